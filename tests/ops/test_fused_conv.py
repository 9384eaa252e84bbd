"""`fused_conv` and `linear` against torch's own layers. tests/native has their kernels on generated shapes."""

import pytest
import torch
import torch.nn.functional as F

import colofast
from colofast import ops
from tests import checks


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(("taps", "upsample"), [((3, 3), False), ((3, 3), True), ((3, 1), False), ((1, 1), False)])
def test_the_formula(backend, taps, upsample):
    x, weight, bias, affine = torch.randn(2, 6, 7, 5), torch.randn(4, 6, *taps), torch.randn(2, 4), torch.randn(2, 6)
    hidden = F.interpolate(F.silu(F.group_norm(x, 3, *affine, 0.1)), scale_factor=1 + upsample)
    expected = F.conv2d(hidden, weight, padding="same") + bias[..., None, None]
    residual = torch.randn_like(expected)
    with colofast.backend(backend):
        y = ops.fused_conv(x, weight, bias, norm=(3, *affine, 0.1), residual=residual, upsample=upsample)
    assert checks.relative_error(y, expected + residual) < 1e-5
    assert y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(4, 5, 5)}, r"\(N, C, H, W\)"),
        ({"x": torch.ones(1, 4, 0, 5)}, "with pixels"),
        ({"weight": torch.ones(2, 4, 5, 5)}, "weight must be"),
        ({"weight": torch.ones(2, 3, 3, 3)}, "weight must be"),
        ({"weight": torch.ones(2, 4, 1, 1), "upsample": True}, "weight must be"),
        ({"bias": torch.ones(4)}, "bias must be"),
        ({"residual": torch.ones(1, 2, 5, 5), "upsample": True}, r"\(1, 2, 10, 10\)"),
        ({"norm": (3, torch.ones(4), torch.ones(4), 1e-5)}, "divisor"),
        ({"norm": (2, None, None, 1e-5)}, "both tensors"),
        ({"norm": torch.nn.GroupNorm(2, 4)}, "norm must be"),
        ({"upsample": 4}, "True or False"),
        ({"weight": torch.ones(2, 4, 3, 3, device="meta")}, "same device"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(ValueError, match=message):
        ops.fused_conv(**{"x": torch.ones(1, 4, 5, 5), "weight": torch.ones(2, 4, 3, 3)} | changes)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_frozen_weight_does_not_keep_its_input(create_graph):
    pytest.importorskip("colofast._C")
    x, weight = torch.randn(2, 4, 5, 5, requires_grad=True), torch.randn(3, 4, 3, 3)
    given = x.clone()
    with colofast.backend("native"):
        y = ops.fused_conv(given, weight)
    given.zero_()  # autograd would refuse this if it had been saved
    found = torch.autograd.grad(y.square().sum(), x, create_graph=create_graph)[0]
    expected = torch.autograd.grad(F.conv2d(x, weight, padding=1).square().sum(), x)[0]
    assert checks.relative_error(found, expected) < 1e-5


def test_weights_whose_strides_torch_cannot_train():
    pytest.importorskip("colofast._C")
    weight = torch.randn(33, 3, 16, 1).permute(0, 2, 1, 3)
    inputs = [torch.randn(1, 4, 4, 16).permute(0, 3, 1, 2), weight]
    plain = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
    found, expected = (checks.outputs_and_gradients(ops.fused_conv, each)[1] for each in (inputs, plain))
    assert max(map(checks.relative_error, found, expected)) < 1e-5


def test_other_dtypes_take_the_reference():
    x, weight = torch.randn(1, 4, 5, 5).double(), torch.randn(2, 4, 3, 3).double()
    torch.testing.assert_close(ops.fused_conv(x, weight), F.conv2d(x, weight, padding=1))
    with colofast.backend("native"), pytest.raises(ValueError, match="float32"):
        ops.fused_conv(x, weight)


def test_an_export_holds_torchs_operators_and_any_batch(monkeypatch):
    monkeypatch.setattr("colofast.ops.native.IS_AMD", True)

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.linear = torch.nn.Conv2d(4, 64, 3), torch.nn.Linear(64, 64)

        def forward(self, x):
            return ops.linear(ops.fused_conv(x, self.conv.weight).permute(0, 2, 3, 1), self.linear.weight)

    block, x = Block(), torch.randn(200, 4, 5, 5)
    program = torch.export.export(block, (x[:2].clone(),), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert "colofast" not in program.graph_module.code
    assert checks.relative_error(program.module()(x), block(x)) < 1e-5
