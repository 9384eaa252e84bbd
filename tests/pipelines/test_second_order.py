"""ColoDiff's default sampler against diffusers' DPM-Solver++. `test_stream.py` does the same for streams."""

import pytest
import torch

from colofast.sampling import PREDICTIONS
from tests.checks import relative_error
from tests.pipelines.streams import pixel_pipe
from tests.sampling.schedulers import dpm_scheduler

SHAPE, STEPS = (2, 6, 3, 4, 6), 5


@torch.no_grad()
def sample_with_diffusers(model, latents, guidance, edit=lambda index, latents: latents):
    variance = "learned_range" if model.config.learn_variance else None
    scheduler = dpm_scheduler(STEPS, model.config.prediction, variance_type=variance)
    labels = torch.tensor([[1, 3]] * len(latents), device=latents.device)
    for index, timestep in enumerate(scheduler.timesteps):
        timesteps = timestep.expand(len(latents)).to(latents.device)
        null = model(latents, timesteps)
        output = (null + guidance * (model(latents, timesteps, labels) - null)).flatten(0, 1)
        output = output if model.config.prediction == "noise" else output[:, :3]  # it drops a variance only from noise
        latents = edit(index, scheduler.step(output, timestep, latents.flatten(0, 1)).prev_sample.view(SHAPE))
    return latents


@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize(("guidance", "learn_variance"), [(1, False), (2.5, False), (2.5, True)])
def test_each_call_follows_diffusers_under_graphs(graph_device, prediction, guidance, learn_variance):
    pipe = pixel_pipe(prediction=prediction, learn_variance=learn_variance).to(graph_device, torch.float32)
    for noise in torch.randn(2, *SHAPE, device=graph_device):
        actual = pipe("polyp", latents=noise, num_inference_steps=STEPS, guidance_scale=guidance).latents
        assert relative_error(actual, sample_with_diffusers(pipe.model, noise, guidance)) < 1e-4
    assert pipe.model_graphs.captures == 1


@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("edit", [lambda i, x: x.flip(1) if i == 1 else x, lambda i, x: x.mul_(0.9)])
def test_a_callback_may_replace_the_latents_write_to_them_or_sample_again(prediction, edit):
    def callback(own, index, timestep, tensors):
        own("nbi", num_clips=2, num_inference_steps=3)
        return {"latents": edit(index, tensors["latents"])}

    pipe, noise = pixel_pipe(prediction=prediction), torch.randn(SHAPE)
    actual = pipe("polyp", latents=noise, num_inference_steps=STEPS, callback_on_step_end=callback).latents
    assert relative_error(actual, sample_with_diffusers(pipe.model, noise, 1, edit)) < 1e-4
