import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from colofast.sampling import PREDICTIONS, History, NoiseSchedule, draw_noise, guided, plan_steps
from tests.checks import relative_error
from tests.sampling.schedulers import THEIR_PREDICTIONS, dpm_scheduler

CPU = torch.device("cpu")
SHAPE = (2, 3, 4, 2, 2)


@given(st.integers(1, 1000), st.sampled_from(["noise", "v", "clean"]))
@pytest.mark.parametrize("sampler", ["ddim", "dpm++"])
def test_a_perfect_model_walks_the_forward_process_back(sampler, count, prediction):
    schedule, (clean, noise) = NoiseSchedule(prediction), torch.randn(2, *SHAPE)
    steps, history = plan_steps(count, sampler, prediction), History()
    assert len({step.timestep for step in steps}) == count
    latents = schedule.add_noise(clean, noise, torch.tensor([999, 999]))
    for step in steps:
        timesteps = torch.full(SHAPE[:2], step.timestep)
        torch.testing.assert_close(latents, schedule.add_noise(clean, noise, timesteps), rtol=0, atol=2e-3)
        latents = step.advance(latents, schedule.target(clean, noise, timesteps), history=history)
    torch.testing.assert_close(latents, clean, rtol=0, atol=2e-3)


def test_timesteps_use_pythons_rounding():
    assert [step.timestep for step in plan_steps(7, "ddim")] == [999, 832, 666, 500, 333, 166, 0]


def test_the_default_steps_end_above_zero_and_every_count_is_sound():
    assert [step.timestep for step in plan_steps(10)] == list(range(999, 0, -100))
    for count in range(1, 1001):
        steps = plan_steps(count)
        timesteps = [step.timestep for step in steps]
        assert timesteps == sorted(set(timesteps), reverse=True) and len(steps) == count
        assert timesteps[0] == 999 and timesteps[-1] >= (1 if count <= 666 else 0)
        assert all(0 <= step.slope_weight < 1 for step in steps)


@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("count", [1, 2, 3, 7, 10, 20, 1000])
def test_second_order_steps_match_diffusers(prediction, count):
    theirs, history = dpm_scheduler(count, prediction), History()
    latents = expected = torch.randn(SHAPE)
    for step, timestep in zip(plan_steps(count, "dpm++", prediction), theirs.timesteps, strict=True):
        output = torch.randn(SHAPE)
        latents = step.advance(latents, output, history=history)
        expected = theirs.step(output, timestep, expected).prev_sample
        assert step.timestep == timestep and relative_error(latents, expected) < 1e-4


def test_a_second_order_step_refuses_to_go_without_a_history():
    with pytest.raises(ValueError, match="History"):
        plan_steps(3)[0].advance(*torch.randn(2, *SHAPE))


@pytest.mark.parametrize(("prediction", "their_name"), THEIR_PREDICTIONS.items())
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


@pytest.mark.parametrize("sampler", ["ddim", "dpm++"])
def test_arithmetic_is_fp32_whatever_the_model_gives(sampler):
    def run(output):
        first, second, _ = plan_steps(3, sampler)
        history = History()
        return second.advance(first.advance(latents, output, history=history), -output, history=history)

    latents, output = torch.randn(SHAPE), torch.full(SHAPE, 6e4, dtype=torch.float16)
    assert torch.equal(run(output), run(output.float()))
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
