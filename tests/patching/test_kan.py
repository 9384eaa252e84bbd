import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import colofast
from colofast.ops.b_splines import b_splines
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


class WholeKAN(nn.Module):
    """Has efficient-kan's helpers too, and the two faults of its `update_grid`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        vars(self).update(vars(ResearchKAN(3, 2)), grid_size=5, grid_eps=0.02)

    @property
    def scaled_spline_weight(self):
        return self.spline_weight * self.spline_scaler[..., None]

    def b_splines(self, x):
        return b_splines(x, self.grid, self.spline_order).to(torch.promote_types(x.dtype, self.grid.dtype))

    def curve2coeff(self, x, y):
        if (self.grid.diff() == 0).any():
            raise RuntimeError("the solver was given NaN")
        return torch.linalg.lstsq(self.b_splines(x).transpose(0, 1), y, driver="gelsd").solution.permute(2, 0, 1)

    def forward(self, x):
        splines = self.b_splines(x).flatten(1) @ self.scaled_spline_weight.flatten(1).T
        return self.base_activation(x) @ self.base_weight.T + splines

    @torch.no_grad()
    def update_grid(self, x, margin=0.01):
        curves = torch.einsum("pik,oik->ipo", self.b_splines(x), self.scaled_spline_weight)
        low, step = x.amin(0) - margin, (x.amax(0) - x.amin(0) + 2 * margin) / self.grid_size
        ranks = torch.arange(self.grid_size + 1)
        inner = (
            x.sort(0).values[ranks * (len(x) - 1) // self.grid_size].lerp(low + step * ranks[:, None], self.grid_eps)
        )
        outer = step * torch.arange(1, self.spline_order + 1)[:, None]
        self.grid.copy_(torch.cat([inner[0] - outer.flip(0), inner, inner[-1] + outer]).T)
        self.spline_weight.copy_(self.curve2coeff(x, curves))


def test_a_patched_layer_refits_as_colofasts_own_does():
    layer, ours, x = WholeKAN(), colofast.nn.KANLinear(3, 2), torch.randn(50, 3)
    ours.load_state_dict(layer.state_dict())
    assert "update_grid" in str(colofast.patch(layer))
    for each in (layer, ours):
        each.update_grid(x)
    torch.testing.assert_close(layer.state_dict(), ours.state_dict())


def test_a_patched_layer_survives_knots_that_coincide():
    layer, x = WholeKAN(), torch.full((50, 3), 1e6)  # an input that has saturated, as under LBFGS
    with pytest.raises(RuntimeError, match="solver"):
        WholeKAN().update_grid(x)
    colofast.patch(layer)
    layer.update_grid(x)
    assert layer(x).isfinite().all()


def test_an_edited_update_grid_is_kept():
    class Damped(WholeKAN):
        def update_grid(self, x, margin=0.01):
            WholeKAN.update_grid(self, x / 2, margin)

    layer = Damped()
    assert colofast.patch(layer)
    assert type(layer).update_grid is Damped.update_grid


@pytest.mark.parametrize("on_class", [False, True])
def test_replaced_helpers_are_run_until_they_are_removed(on_class, monkeypatch):
    layer, x, fused = WholeKAN(), torch.randn(8, 3), calls(monkeypatch, "kan_linear")
    colofast.patch(layer)
    base = layer.base_activation(x) @ layer.base_weight.T
    with monkeypatch.context() as patcher:
        patcher.setattr(WholeKAN if on_class else layer, "b_splines", lambda *_: torch.zeros(8, 3, 8))
        patcher.setattr(WholeKAN if on_class else layer, "update_grid", lambda *_: fused.append("theirs"))
        torch.testing.assert_close(layer(x), base)
        layer.update_grid(x)
    with monkeypatch.context() as patcher:
        patcher.setattr(WholeKAN, "scaled_spline_weight", property(lambda self: 0 * self.spline_weight))
        torch.testing.assert_close(layer(x), base)
    layer(x)
    assert fused == ["theirs", (8, 3)]


def test_a_half_precision_layer_can_still_run_its_own_forward():
    layer, x = WholeKAN(), torch.randn(8, 3)
    expected = layer(x)
    colofast.patch(layer)
    layer.base_activation.register_forward_hook(lambda *_: None)
    assert (layer.bfloat16()(x.bfloat16()) - expected).norm() < 0.03 * expected.norm()
