import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import colofast
from tests.patching.subjects import ResearchKAN, Subject, assert_same, calls, kan, reasons


class Swish(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    grid_size=st.integers(1, 12),
    spline_order=st.integers(1, 3),
    scaler=st.booleans(),
    activation=st.sampled_from([nn.SiLU, Swish, nn.GELU, nn.PReLU]),
)
def test_any_settings_match(grid_size, spline_order, scaler, activation):
    plain = kan(grid_size=grid_size, spline_order=spline_order, scaler=scaler, activation=activation)
    assert_same(plain.patched(), plain)


@pytest.mark.parametrize("name", ["kan", "kan_moved_knots"])
def test_matches_the_released_code(shared, name):
    case = load_file(shared / "conformance" / f"{name}.safetensors")
    layer = ResearchKAN(case["x"].shape[-1], case["output"].shape[-1])
    assert colofast.patch(layer)
    layer.load_state_dict({key.removeprefix("state."): case[key] for key in case if key.startswith("state.")})
    assert (layer(case["x"]) - case["output"]).norm() < 1e-4 * case["output"].norm()


def test_swish_is_done_in_the_kernel(monkeypatch):
    twin = kan(activation=Swish).patched()
    monkeypatch.setattr(type(twin.model[0].base_activation), "forward", None)
    fused = calls(monkeypatch, "kan_linear")
    twin()
    assert fused == [(2, 5, 7), (2, 5, 9)]


def test_an_activation_with_a_weight_per_channel_sees_rows():
    layer = ResearchKAN(5, 3, activation=lambda: nn.PReLU(5))
    nn.init.normal_(layer.base_activation.weight)
    plain = Subject(layer, (torch.randn(2, 5, 5),))
    assert_same(plain.patched(), plain)


def test_later_changes_to_knots_and_activations_are_followed():
    plain = kan()
    twin = plain.patched()
    twin()
    for subject in (plain, twin):
        subject.model[0].grid.data[:, 4] += 0.1
        subject.model[2].base_activation.register_forward_hook(lambda module, args, output: 3 * output)
    assert_same(twin, plain)


def test_knots_stay_exact_in_half_precision_until_unpatched():
    plain = kan()
    twin = plain.patched().to("cpu", torch.bfloat16)
    assert torch.equal(twin.model[0].grid, plain.model[0].grid)
    colofast.unpatch(twin.model)
    assert torch.equal(twin(), plain.to("cpu", torch.bfloat16)())


def edited(change):
    """A copy of the layer's class, not a subclass, whose forward passes through `change`."""

    class Edited(nn.Module):
        def forward(self, x):
            return change(self, x, ResearchKAN.forward)

    layer = ResearchKAN(4, 3)
    layer.__class__ = Edited
    return layer


class Subclass(ResearchKAN):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Subclass(4, 3), "subclass with its own forward"),
        (lambda: ResearchKAN(4, 3, spline_order=4), "spline order is 4"),
        (lambda: ResearchKAN(4, 3, activation=lambda: nn.SiLU(inplace=True)), "in place"),
        (lambda: colofast.nn.KANLinear(4, 3), "colofast's own"),
        (lambda: edited(lambda self, x, f: f(self, x.tanh())), "computes something other"),
        (lambda: edited(lambda self, x, f: f(self, x.detach())), "computes something other"),
        (lambda: edited(lambda self, x, f: f(self, x) * (1 + self.training)), "computes something other"),
        (lambda: edited(lambda self, x, f: (f(self, x), x)), "computes something other"),
        (lambda: edited(lambda self, x, f: [f(self, x)]), "returns a list"),
        (lambda: edited(lambda self, x, f: f(self, vars(self).setdefault("seen", x))), "stores something"),
    ],
)
def test_what_is_not_the_released_layer_is_left(make, reason):
    layer = make()
    with pytest.warns(UserWarning, match="Nothing was patched"):
        assert reason in reasons(colofast.patch(layer))[""]


def test_an_unedited_copy_and_a_subclass_that_only_adds_methods_are_swapped():
    class Pruned(ResearchKAN):
        def prune(self):
            self.spline_scaler.data.zero_()

    assert colofast.patch(edited(lambda self, x, f: f(self, x)))
    assert colofast.patch(Pruned(4, 3))
