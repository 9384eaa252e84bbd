"""Noise schedules, samplers and CUDA-graph capture."""

from colofast.sampling.graphs import GraphCache
from colofast.sampling.noise import Generators, draw_noise
from colofast.sampling.samplers import DEFAULT_SAMPLER, SAMPLERS, Step, check_sampler, guided, plan_steps
from colofast.sampling.schedule import PREDICTIONS, TRAIN_STEPS, NoiseSchedule
from colofast.sampling.second_order import History

__all__ = [
    "DEFAULT_SAMPLER",
    "PREDICTIONS",
    "SAMPLERS",
    "TRAIN_STEPS",
    "Generators",
    "GraphCache",
    "History",
    "NoiseSchedule",
    "Step",
    "check_sampler",
    "draw_noise",
    "guided",
    "plan_steps",
]
