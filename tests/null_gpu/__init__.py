"""A GPU that computes nothing, on which torch and Triton run their real CUDA host code.

It shows that a path runs on a given architecture and memory size, with its peak memory, kernels, captures and
synchronisations. It refuses a launch past the card's limits, and what CUDA forbids during a capture. It cannot show
a value (reads give zeros, and a flag gives true), a kernel's time or cuDNN's workspace. It lacks cuDNN's attention,
cuSOLVER, NCCL and `nonzero`, so build a KAN on the CPU, or under `pinv_on_the_cpu`.

    python -m tests.null_gpu --sm 86 --gib 8 script.py

In a test:

    def add(size):
        x = torch.empty(size, device="cuda")
        with marked("add"):
            return (x + x).shape

    def test_one_kernel():
        outcome = run(add, 1024, sm=75)
        assert outcome.result == [1024] and outcome.blocks["add"].kernels == 1
"""

from tests.null_gpu.blocks import Block, marked
from tests.null_gpu.running import Outcome, run
from tests.null_gpu.solver import pinv_on_the_cpu

__all__ = ["Block", "Outcome", "marked", "pinv_on_the_cpu", "run"]
