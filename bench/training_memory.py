"""Counts the tensors alive during one of ColoDiff's training steps. It needs no GPU, and measures nothing.

The step runs on fake tensors through the Triton ops, under autocast. Scratch memory inside an op, the allocator's
slack and CUDA's own context are not in the count.
"""

import argparse
import weakref
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from colofast.cli.options import parse_size
from colofast.models import ColoDiff, ColoDiffConfig
from colofast.ops import backend

STATE_COPIES = 4  # in fp32: the weights, their average and AdamW's two moments


class PeakBytes(TorchDispatchMode):
    """The most that the results of operators hold at once. Views and writes in place add nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given, made = (
            {id(x.untyped_storage()): x.untyped_storage() for x in tree_leaves(tree) if torch.is_tensor(x)}
            for tree in ((args, kwargs), result)
        )
        for storage in (made[key] for key in made.keys() - given.keys()):
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def count(config: ColoDiffConfig, batch: int, checkpointing: bool) -> tuple[int, int]:
    """Bytes of the state that lasts between steps, and of the peak of activations and gradients above that."""
    with FakeTensorMode(), mock.patch.object(backend, "INTERPRETED", True), backend.backend("triton"):
        model = ColoDiff(config)
        model.gradient_checkpointing = checkpointing
        latents = torch.empty(batch, config.frames, config.channels, *config.latent_size)
        with PeakBytes() as counted:
            with torch.autocast("cpu", torch.float16):  # as large as bf16, which the ops refuse on a CPU
                loss = F.mse_loss(model(latents, torch.zeros(latents.shape[:2], dtype=torch.long)).float(), latents)
            loss.backward()
    return STATE_COPIES * sum(weight.numel() * 4 for weight in model.parameters()), counted.peak


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.training_memory", description=__doc__)
    parser.add_argument("--preset", default="paper")
    parser.add_argument("--size", default="640x512", help="of frames, which the VAE shrinks by 8")
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=1, help="clips in one pass")
    options = parser.parse_args()
    latent_size = tuple(side // 8 for side in parse_size(options.size))
    config = ColoDiffConfig.preset(options.preset, frames=options.frames, latent_size=latent_size)
    for checkpointing in False, True:
        state, peak = (size / 2**30 for size in count(config, options.batch_size, checkpointing))
        print(
            f"{'with' if checkpointing else 'without'} gradient checkpointing: {state:.1f} GiB of state "
            f"+ {peak:.1f} GiB of activations and gradients = {state + peak:.1f} GiB, counted"
        )


if __name__ == "__main__":
    main()
