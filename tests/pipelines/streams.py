from itertools import islice

import numpy as np
import torch

from colofast.models import FrameCodec
from colofast.pipelines import ColoDiffPipeline
from tests.models.subjects import random_model


def pixel_pipe(**changes):
    """Windows of six frames of 6x4, two of them context."""
    settings = {"channels": 3, "frames": 6, "max_context_frames": 2, "prediction": "clean"} | changes
    model = random_model(**settings)
    model.head.weight.data *= 0.3  # keeps most pixels off the ends of their range
    return ColoDiffPipeline(model, FrameCodec.load("none"))


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def start(pipe, label="polyp", **options):
    return pipe.stream(label, **{"generator": seeded(), "num_inference_steps": 3} | options)


def take(stream, count):
    return np.stack(list(islice(stream, count)))
