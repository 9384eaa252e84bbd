import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from colofast.sampling import NoiseSchedule, draw_noise, guided, plan_steps

CPU = torch.device("cpu")
SHAPE = (2, 3, 4, 2, 2)


@given(st.integers(1, 1000), st.sampled_from(["noise", "v", "clean"]))
def test_ddim_with_a_perfect_model_walks_the_forward_process_back(count, prediction):
    schedule, (clean, noise) = NoiseSchedule(prediction), torch.randn(2, *SHAPE)
    steps = plan_steps(count, "ddim", prediction)
    assert len({step.timestep for step in steps}) == count
    latents = schedule.add_noise(clean, noise, torch.tensor([999, 999]))
    for step in steps:
        timesteps = torch.full(SHAPE[:2], step.timestep)
        torch.testing.assert_close(latents, schedule.add_noise(clean, noise, timesteps), rtol=0, atol=2e-3)
        latents = step.advance(latents, schedule.target(clean, noise, timesteps))
    torch.testing.assert_close(latents, clean, rtol=0, atol=2e-3)


def test_timesteps_use_pythons_rounding():
    assert [step.timestep for step in plan_steps(7)] == [999, 832, 666, 500, 333, 166, 0]


@pytest.mark.parametrize(
    ("prediction", "their_name"), [("noise", "epsilon"), ("v", "v_prediction"), ("clean", "sample")]
)
@pytest.mark.parametrize(("channels", "variance"), [(4, "fixed_small"), (8, "learned_range")])
def test_ancestral_matches_diffusers(prediction, their_name, channels, variance):
    diffusers = pytest.importorskip("diffusers")
    steps = plan_steps(6, "ancestral", prediction)
    theirs = diffusers.DDPMScheduler(variance_type=variance, prediction_type=their_name, clip_sample=False)
    theirs.set_timesteps(timesteps=[step.timestep for step in steps])
    for step in steps:
        latents, output = torch.randn(1, 2, 4, 2, 2), torch.randn(1, 2, channels, 2, 2).tanh()
        expected = theirs.step(output[0], step.timestep, latents[0], torch.Generator().manual_seed(1)).prev_sample
        noise = draw_noise(latents.shape, torch.Generator().manual_seed(1), CPU)
        torch.testing.assert_close(step.advance(latents, output, noise)[0], expected, rtol=1e-3, atol=1e-3)


def test_arithmetic_is_fp32_whatever_the_model_gives():
    latents, output = torch.randn(SHAPE), torch.full(SHAPE, 6e4, dtype=torch.float16)
    step = plan_steps(2)[0]
    assert torch.equal(step.advance(latents, output), step.advance(latents, output.float()))
    assert guided(output, -output, 5.0, 4).eq(54e4).all()


def test_guidance_leaves_the_variance_alone():
    conditional, null = torch.randn(2, 1, 2, 8, 2, 2)
    result = guided(conditional, null, 3.0, 4)
    torch.testing.assert_close(result[:, :, :4], (null + 3 * (conditional - null))[:, :, :4])
    assert torch.equal(result[:, :, 4:], conditional[:, :, 4:])


@pytest.mark.parametrize(
    ("arguments", "message"), [((0,), "1 to 1000"), ((1001,), "1 to 1000"), ((5, "euler"), "ddim")]
)
def test_bad_plans(arguments, message):
    with pytest.raises(ValueError, match=message):
        plan_steps(*arguments)
