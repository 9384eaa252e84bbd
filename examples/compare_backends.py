"""Run one op on this machine's kernel and on its PyTorch reference, and print the error and time of each."""

import torch
from torch.utils.benchmark import Timer

import colofast
from colofast import ops

device, dtype, kernel = ("cuda", torch.float16, "triton") if torch.cuda.is_available() else ("cpu", None, "native")
inputs = torch.randn(4, 1, 16, 64, 4, 64, device=device, dtype=dtype)  # q, k, v and embed, each (B, F, P, heads, dim)

with colofast.backend("torch"):
    exact = ops.timestream_attention(*inputs.double())

errors = {}
for name in "torch", kernel:
    with colofast.backend(name):
        errors[name] = (ops.timestream_attention(*inputs) - exact).abs().max().item()
        timer = Timer("ops.timestream_attention(*inputs)", globals=globals(), num_threads=torch.get_num_threads())
        print(f"{name:8} largest error {errors[name]:.1e}, {timer.blocked_autorange().median * 1000:.2f} ms")
