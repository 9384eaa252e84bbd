import pytest
import torch
from diffusers import EulerDiscreteScheduler, UNetSpatioTemporalConditionModel

import colofast
from bench.rivals.depthpilot import PlainDepthPilot
from bench.rivals.svd import SCHEDULER, UNET, random_unet
from colofast.models import DepthPilot, DepthPilotConfig
from colofast.models.depthpilot.image_encoder import ImageEncoder, shrink
from colofast.sampling.euler import euler_step, input_scale, karras_sigmas, velocity
from tests.checks import relative_error
from tests.depthpilot.subjects import wake, write_vision_model


def small_model(**changes):
    unet = random_unet(True).requires_grad_()
    return DepthPilot(DepthPilotConfig.of_unet(unet.config, **{"downscale": 2, "depth_width": 8} | changes), unet)


def inputs(clips=2, frames=3, height=5, width=6):
    latents, depth = torch.randn(clips, frames, 4, height, width), torch.randn(clips, frames, 2 * height, 2 * width)
    return latents, torch.randn(clips), torch.randn(clips, 1, 32), torch.tensor([[6.0, 127, 0.02]] * clips), depth


def count(module):
    return sum(weight.numel() for weight in module.parameters())


def test_full_size_has_svds_keys_and_shapes():
    with torch.device("meta"):
        model, svd = DepthPilot(DepthPilotConfig.preset("paper")), UNetSpatioTemporalConditionModel(**UNET)
        features = model.encode_depth(torch.empty(1, 16, 256, 256))
    assert {k: v.shape for k, v in model.unet.state_dict().items()} == {k: v.shape for k, v in svd.state_dict().items()}
    assert count(model.unet) == 1_524_623_082
    assert 2.5e6 < count(model.depth_encoder) < 3.5e6 and len(model.asd) == 9
    assert features.shape == (16, 320, 16, 16)


def test_fresh_model_is_svd_whatever_the_depth():
    latents, timesteps, embedding, ids, depth = inputs()
    reference = torch.randn_like(latents[:, 0])
    sample = torch.cat([latents, reference[:, None].expand_as(latents)], 2)
    with torch.no_grad():
        expected = random_unet(True)(sample, timesteps, embedding, ids).sample
        assert relative_error(small_model()(latents, timesteps, embedding, ids, depth, reference), expected) < 1e-5


def test_outputs_and_gradients_match_plain_pytorch(device):
    model = wake(small_model()).to(device)
    plain, given = PlainDepthPilot(model), [x.to(device) for x in inputs()]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        ours, theirs = model(*given), plain(*given)
        for output in ours, theirs:
            output.square().mean().backward()
    assert relative_error(ours, theirs) < 1e-4
    expected = dict(plain.named_parameters())
    for name, weight in model.named_parameters():
        if not name.startswith("unet.") or "conv_in" in name:
            assert weight.grad.any() and relative_error(weight.grad, expected[name].grad) < 2e-3, name


def test_each_clip_follows_its_own_depth():
    model, given = wake(small_model()), inputs()
    with torch.no_grad():
        both = model(*given)
        assert relative_error(model(*(x[1:] for x in given)), both[1:]) < 1e-4
        assert relative_error(model(*given[:4], given[4].flip(0)), both) > 1e-2


def test_ablations_and_chosen_blocks():
    assert not small_model(pda=False, asd=False).adapter_state()
    assert {name.split(".")[0] for name in small_model(pda=False).adapter_state()} == {"asd"}
    assert {name.split(".")[0] for name in small_model(asd=False).adapter_state()} == {"depth_encoder", "gamma"}
    assert list(small_model(asd_after=["mid_block"]).asd) == ["mid_block"]
    with pytest.raises(ValueError, match=r"'middle'.*mid_block"):
        small_model(asd_after=["middle"])
    with pytest.raises(ValueError, match=r"depth must be \(2, 3, 10, 12\)"):
        small_model()(*inputs()[:4], torch.ones(2, 3, 5, 6))


@pytest.mark.parametrize("steps", [1, 2, 25])
def test_euler_is_diffusers(steps):
    scheduler = EulerDiscreteScheduler(**SCHEDULER)
    scheduler.set_timesteps(steps)
    sigmas = karras_sigmas(steps)
    torch.testing.assert_close(sigmas, scheduler.sigmas)
    latents = torch.randn(50) * scheduler.init_noise_sigma
    for index, timestep in enumerate(scheduler.timesteps):
        torch.testing.assert_close(latents * input_scale(sigmas[index]), scheduler.scale_model_input(latents, timestep))
        prediction = torch.randn(50)
        ours = euler_step(latents, prediction, *sigmas[index : index + 2])
        latents = scheduler.step(prediction, timestep, latents).prev_sample
        assert relative_error(ours, latents) < 1e-4


@pytest.mark.parametrize("sigma", [0.01, 1.0, 80.0])
def test_the_training_target_leads_the_sampler_to_the_clean_clip(sigma):
    clean, noise, sigma = torch.randn(50), torch.randn(50), torch.tensor(sigma)
    reached = euler_step(clean + sigma * noise, velocity(clean, noise, sigma), sigma, torch.zeros(()))
    assert relative_error(reached, clean) < 1e-4


@pytest.mark.parametrize("size", [(576, 1024), (256, 256), (30, 500)])
def test_images_are_shrunk_as_svd_does(size):
    from diffusers.pipelines.stable_video_diffusion.pipeline_stable_video_diffusion import _resize_with_antialiasing

    images = torch.rand(1, 3, *size)
    assert relative_error(shrink(images, 224), _resize_with_antialiasing(images, (224, 224))) < 1e-5


def test_any_vision_model_encodes_images(tmp_path):
    encoder = ImageEncoder.load(write_vision_model(tmp_path))
    embeddings = encoder(torch.randint(256, (2, 12, 20, 3), dtype=torch.uint8))
    assert embeddings.shape == (2, encoder.width) == (2, 8) and not torch.allclose(*embeddings)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="cannot load the image encoder"):
        ImageEncoder.load(tmp_path)


@pytest.mark.gpu
def test_half_precision_kernels_are_as_accurate_as_plain_pytorch(device, dtype):
    model, given = wake(small_model()).to(device), [x.to(device) for x in inputs(height=16, width=16)]
    with torch.no_grad():
        with colofast.backend("torch"):
            exact = PlainDepthPilot(model).double()(*(x.double() for x in given))
        given[2] = given[2].to(dtype)
        ours, plain = model.to(dtype)(*given), PlainDepthPilot(model)(*given)
    assert relative_error(ours, exact) < 2 * relative_error(plain, exact) + 1e-4
