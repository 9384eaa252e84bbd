"""diffusers' DPM-Solver++ (2M), which ours is held to."""

import pytest
import torch

THEIR_PREDICTIONS = {"noise": "epsilon", "v": "v_prediction", "clean": "sample"}


def dpm_scheduler(count, prediction, **options):
    scheduler = pytest.importorskip("diffusers").DPMSolverMultistepScheduler(
        prediction_type=THEIR_PREDICTIONS[prediction], timestep_spacing="trailing", **options
    )
    scheduler.alphas_cumprod = (1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)).cumprod(0)  # theirs is fp32
    scheduler.set_timesteps(count)
    return scheduler
