"""Noise schedules, samplers and CUDA-graph capture."""

from colofast.sampling.graphs import GraphCache
from colofast.sampling.noise import Generators, draw_noise
from colofast.sampling.samplers import SAMPLERS, Step, guided, plan_steps
from colofast.sampling.schedule import PREDICTIONS, TRAIN_STEPS, NoiseSchedule

__all__ = [
    "PREDICTIONS",
    "SAMPLERS",
    "TRAIN_STEPS",
    "Generators",
    "GraphCache",
    "NoiseSchedule",
    "Step",
    "draw_noise",
    "guided",
    "plan_steps",
]
