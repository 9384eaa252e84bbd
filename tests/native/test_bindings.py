"""`colofast._C` refuses tensors that its kernels would misread, and the package runs without it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from colofast.ops import native

_C = pytest.importorskip("colofast._C")
ones = torch.ones


def kan(**changes):
    weights = {"base": ones(2, 3), "spline": ones(2, 3, 8), "scaler": ones(2, 3), "grid": ones(3, 12).cumsum(1)}
    return "kan_forward", {"x": ones(4, 3), **weights, "order": 3, "y": ones(4, 2)} | changes


def conv(**changes):
    source = {"x": ones(1, 4, 4, 3), "statistics": None, "norm_weight": None, "norm_bias": None}
    rest = {"reversed": False, "bias": None, "residual": None, "factor": 1.0, "y": ones(1, 4, 4, 2)}
    return "conv_forward", source | {"weight": ones(2, 3, 3, 3)} | rest | changes


def attention(**changes):
    tensors = dict.fromkeys("qkv", ones(1, 4, 3, 2, 8)) | {"embed": None, "lam": None}
    return "attention_forward", tensors | {"out": ones(1, 4, 3, 2, 8), "softmax": ones(1, 3, 2, 2, 4)} | changes


def freed(*shape):
    x = ones(2, *shape)[1]
    x.untyped_storage().resize_(0)
    return x


BAD_CALLS = [
    (lambda: kan(x=ones(4, 5)), r"x has shape \[4, 5\]; pass \[4, 3\]"),
    (lambda: kan(x=ones(4, 3).double()), "64 bits"),
    (lambda: kan(x=ones(12)), "1 axes"),
    (lambda: kan(x=ones(3, 4).T), "contiguous"),
    (lambda: kan(x=ones(0, 3)), "x is missing or empty"),
    (lambda: kan(x=freed(4, 3)), "freed"),
    (lambda: kan(scaler=ones(3, 2)), "spline_scaler"),
    (lambda: kan(order=4), "order of 1 to 3"),
    (lambda: kan(grid=ones(3, 11)), "grid has shape"),
    (lambda: kan(grid=-ones(3, 12).cumsum(1)), "ascending"),
    (lambda: kan(grid=ones(3, 12) * torch.nan), "finite"),
    (lambda: kan(y=ones(3, 2)), "y has shape"),
    (lambda: conv(weight=ones(2, 3, 5, 5)), "the kernel is 5x5"),
    (lambda: conv(weight=ones(2, 4, 3, 3)), "weight has shape"),
    (lambda: conv(factor=2.0), "the result has shape"),
    (lambda: conv(x=ones(1, 4, 3, 4).transpose(2, 3)), "adjacent values"),
    (lambda: conv(statistics=ones(1, 2, 3)), "weight is missing"),
    (lambda: conv(residual=ones(1, 4, 3, 2)), "residual has shape"),
    (lambda: attention(k=ones(1, 3, 3, 2, 8)), "k has shape"),
    (lambda: attention(lam=ones(2, 8)), "lam has no use"),
    (lambda: attention(softmax=ones(1, 3, 2, 2, 3)), "softmax has shape"),
]


@pytest.mark.parametrize(("make", "message"), BAD_CALLS)
def test_bad_arguments(make, message):
    name, arguments = make()
    with pytest.raises(ValueError, match=message):
        native.run(name, *arguments.values(), into=[])


def test_the_fastest_instruction_set_comes_first():
    assert list(_C.INSTRUCTION_SETS) == [name for name in ("avx512", "avx2", "portable") if name in _C.INSTRUCTION_SETS]
    assert _C.INSTRUCTION_SETS[-1] == "portable"


def test_the_variable_chooses_the_instruction_set(monkeypatch):
    monkeypatch.setenv("COLOFAST_INSTRUCTION_SET", "Portable")
    assert native._instruction_set() == "portable"
    monkeypatch.setenv("COLOFAST_INSTRUCTION_SET", "mmx")
    with pytest.raises(ValueError, match=r"'mmx'; this CPU runs .*portable"):
        native._instruction_set()
    monkeypatch.setattr(native, "INSTRUCTION_SET", "mmx")
    with pytest.raises(ValueError, match=r"'mmx'.*portable"):
        native.run("kan_forward", *kan()[1].values(), into=[])


WITHOUT_THE_EXTENSION = """
import sys
sys.modules["colofast._C"] = None
import torch, colofast
from bench.rivals.autoencoder import random_vae
from tests import checks
from tests.native.cases import MAKERS, generated

assert colofast.ops.native.MISSING
results = [checks.outputs_and_gradients(*generated(maker, 0)) for maker in MAKERS]
vae, latents = random_vae(small=True), torch.randn(1, 4, 4, 4)
plain = vae.decode(latents).sample
colofast.patch(vae)
assert checks.relative_error(vae.decode(latents).sample, plain) < 1e-5
assert colofast.load("demo")(num_inference_steps=1).frames.any()
torch.save(results, sys.argv[1])
"""


def test_everything_runs_without_the_extension(tmp_path):
    from tests import checks
    from tests.native.cases import MAKERS, generated

    command = [sys.executable, "-c", WITHOUT_THE_EXTENSION, tmp_path / "results.pt"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], env=os.environ | {"OMP_NUM_THREADS": "1"})
    ours = [checks.outputs_and_gradients(*generated(maker, 0)) for maker in MAKERS]
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), ours, rtol=1e-3, atol=1e-3)
