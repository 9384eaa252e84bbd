import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import colofast
from bench.rivals.efficient_kan import efficient_kan
from colofast.nn import KANLinear
from colofast.ops import native


def random_layer(*arguments, **options):
    """A fresh layer's splines are under 1% of its output, which would hide a fault in them."""
    layer = KANLinear(*arguments, **options)
    nn.init.normal_(layer.spline_weight)
    return layer


def relative_error(actual, expected):
    return ((actual.cpu() - expected.cpu()).abs().max() / expected.abs().max().cpu()).item()


@pytest.fixture(params=["torch", "native", "triton"])
def served(request, device):
    """Forces each back end in turn, and gives the device that it serves."""
    if request.param == "native" and native.MISSING:
        pytest.skip(native.MISSING)
    with colofast.backend(request.param):
        yield "cpu" if request.param == "native" else device


@pytest.mark.parametrize("name", ["kan", "kan_moved_knots"])
def test_conformance(shared, served, name):
    case = load_file(shared / "conformance" / f"{name}.safetensors")
    outputs, inputs = case["state.base_weight"].shape
    layer = KANLinear(inputs, outputs).to(served)
    layer.load_state_dict({key.removeprefix("state."): case[key] for key in case if key.startswith("state.")})
    x = case["x"].to(served).requires_grad_()
    y = layer(x)
    y.backward(case["grad_output"].to(served))
    results = {"output": y, "grad_x": x.grad, **{f"grad.{key}": p.grad for key, p in layer.named_parameters()}}
    for key, result in results.items():
        assert relative_error(result, case[key]) < 1e-5, key


def fit(device, steps):
    """The losses of a 2-5-1 KAN on exp(sin(pi a) + b²), with its knots moved once on the way."""
    torch.manual_seed(0)
    model = nn.Sequential(KANLinear(2, 5), KANLinear(5, 1)).to(device)
    x = (2 * torch.rand(32, 2) - 1).to(device)
    target = torch.exp(torch.sin(torch.pi * x[:, :1]) + x[:, 1:] ** 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    losses = []
    for step in range(steps):
        if step == steps // 2:
            model[1].update_grid(model[0](x))
        loss = F.mse_loss(model(x), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("steps", "share_left"), [(8, 0.5), pytest.param(200, 0.005, marks=pytest.mark.slow)])
def test_each_back_end_fits_to_the_same_loss(served, steps, share_left):
    losses = fit(served, steps)
    with colofast.backend("torch"):
        expected = fit("cpu", steps)
    assert losses[-1] < share_left * losses[0]
    assert losses == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("standalone", [True, False])
def test_state_dict_has_efficient_kans_keys(standalone):
    state = KANLinear(3, 2, grid_size=4, spline_order=2, enable_standalone_scale_spline=standalone).state_dict()
    expected = {"base_weight": (2, 3), "spline_weight": (2, 3, 6), "spline_scaler": (2, 3), "grid": (3, 9)}
    if not standalone:
        del expected["spline_scaler"]
    assert [(key, value.shape) for key, value in state.items()] == list(expected.items())


@pytest.mark.parametrize(("standalone", "scale"), [(True, 1), (False, 3)])
def test_fresh_splines_pass_through_the_noise(standalone, scale):
    torch.manual_seed(1)
    layer = KANLinear(4, 3, scale_spline=3.0, enable_standalone_scale_spline=standalone, grid_range=[0, 2])
    torch.manual_seed(1)
    base_weight = torch.empty(3, 4).uniform_(-0.5, 0.5)
    noise = (torch.rand(6, 4, 3) - 0.5) * 0.1 / 5
    values = torch.einsum("pik,oik->pio", layer.b_splines(layer.grid.T[3:-3]), layer.spline_weight)
    torch.testing.assert_close(layer.base_weight, base_weight)
    torch.testing.assert_close(values, scale * noise, atol=1e-7, rtol=1e-4)


def test_a_wide_layer_factors_one_small_matrix_per_input(monkeypatch):
    shapes, pinv = [], torch.linalg.pinv
    monkeypatch.setattr(torch.linalg, "pinv", lambda matrix: shapes.append(matrix.shape) or pinv(matrix))
    KANLinear(320, 640)
    assert shapes == [(320, 6, 8)]


@pytest.mark.parametrize("standalone", [True, False])
def test_update_grid_keeps_a_function_that_the_new_knots_can_hold(served, standalone):
    layer = random_layer(3, 4, enable_standalone_scale_spline=standalone).to(served)
    x = torch.rand(2, 24, 3, device=served) * 0.38 + 0.21  # inside one old interval, where each spline is one cubic
    before, knots = layer(x), layer.grid.clone()
    layer.update_grid(x)
    assert (layer.grid - knots).abs().max() > 1
    assert relative_error(layer(x), before) < 1e-4


def test_update_grid_places_knots_as_released():
    layer = KANLinear(1, 1, grid_size=2, spline_order=2, grid_eps=0.5)
    layer.update_grid(torch.tensor([[8.0], [0.0], [1.0], [3.0], [2.0]]), margin=1)
    # Quantiles (0, 2, 8) and even knots (-1, 4, 9), half of each; then steps of 5.
    assert layer.grid.tolist() == [[-10.5, -5.5, -0.5, 3.0, 8.5, 13.5, 18.5]]


def test_update_grid_survives_a_constant_input(served):
    layer = random_layer(2, 3, grid_eps=0.0).to(served)
    x = torch.stack([torch.full((30,), 0.25), torch.full((30,), -0.5)], dim=1).to(served)
    before = layer(x)
    layer.update_grid(x)
    assert relative_error(layer(x), before) < 1e-4


@pytest.mark.parametrize("x", [torch.full((4, 3), torch.nan), torch.zeros(0, 3), torch.zeros(4, 2)])
def test_update_grid_refuses_bad_samples_and_changes_nothing(x):
    layer = KANLinear(3, 2)
    state = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match="x has"):
        layer.update_grid(x)
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)


def test_regularization_loss():
    layer = KANLinear(2, 2)
    with torch.no_grad():
        layer.spline_weight.copy_(torch.tensor([[1.0, -1.0], [2.0, 0.0]]).unsqueeze(-1))
    loss = layer.regularization_loss(regularize_activation=2.0, regularize_entropy=3.0)
    loss.backward()
    assert loss.item() == pytest.approx(2 * 4 + 3 * 1.0397208)  # the entropy of (1/4, 1/4, 1/2, 0)
    assert layer.spline_weight.grad.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_knots_stay_fp32_in_half_precision(dtype):
    layer = KANLinear(3, 2)
    knots = layer.grid.clone()
    nn.Sequential(layer).to(dtype)
    assert layer.base_weight.dtype == dtype
    torch.testing.assert_close(layer.grid, knots, rtol=0, atol=0)
    assert layer(torch.full((1, 3), 27000, dtype=dtype)).isfinite().all()
    assert layer.double().grid.dtype == torch.float64


@pytest.mark.parametrize("activation", [nn.GELU, nn.Identity, lambda: nn.ReLU(inplace=True)])
def test_other_base_activations(served, activation):
    layer = random_layer(5, 3, base_activation=activation).to(served)
    x = torch.randn(7, 5, device=served, requires_grad=True)
    splines = efficient_kan(x, 0 * layer.base_weight, layer.spline_weight, layer.spline_scaler, layer.grid)
    expected = splines + F.linear(activation()(x.clone()), layer.base_weight)
    actual = layer(x)
    torch.testing.assert_close(actual, expected)
    inputs = [x, *layer.parameters()]
    torch.testing.assert_close(torch.autograd.grad(actual.sum(), inputs), torch.autograd.grad(expected.sum(), inputs))


def test_copies_and_a_layer_built_on_meta_give_the_same_output():
    layer, x = random_layer(4, 3), torch.randn(9, 4)
    layer.update_grid(x)
    with torch.device("meta"):
        empty = KANLinear(4, 3)
    empty.to_empty(device="cpu").load_state_dict(layer.state_dict())
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), empty):
        assert torch.equal(other(x), layer(x))


@pytest.mark.parametrize(
    "options", [{"in_features": 0}, {"grid_size": 0}, {"spline_order": -1}, {"grid_range": (1, -1)}], ids=str
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        KANLinear(**{"in_features": 2, "out_features": 2, **options})


@pytest.fixture
def one_process_mesh():
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_reset_parameters_makes_a_new_layer_of_whatever_was_there():
    with torch.device("meta"):
        layer = KANLinear(3, 2, grid_range=(0, 4))
    for tensor in layer.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan)
    torch.manual_seed(0)
    layer.reset_parameters()
    torch.manual_seed(0)
    torch.testing.assert_close(layer.state_dict(), KANLinear(3, 2, grid_range=(0, 4)).state_dict(), rtol=0, atol=0)


def test_fsdp2_initialises_trains_and_frees_a_model_built_on_meta(one_process_mesh):
    with torch.device("meta"):
        model = nn.Sequential(KANLinear(8, 4), KANLinear(4, 2))
    for part in (*model, model):
        fully_shard(part, mesh=one_process_mesh)
    for layer in model.to_empty(device="cpu"):
        layer.reset_parameters()
    whole = nn.Sequential(KANLinear(8, 4), KANLinear(4, 2))
    for name, parameter in model.named_parameters():
        whole.get_parameter(name).data.copy_(parameter.full_tensor())
    x = torch.randn(5, 8)
    for each in (model, whole) * 2:  # FSDP2 frees the gathered weights' storage after each pass, and grows it again
        each(x).sum().backward()
    torch.testing.assert_close([p.grad.full_tensor() for p in model.parameters()], [p.grad for p in whole.parameters()])
