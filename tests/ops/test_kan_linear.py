import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

import colofast
from bench.rivals.efficient_kan import efficient_kan
from colofast.kernels.launch import Gpu
from colofast.ops import kan_linear, native
from colofast.ops.b_splines import b_splines, uniform_knots
from tests import checks

kernels = pytest.importorskip("colofast.kernels.kan_linear")
needs_native = pytest.mark.skipif(bool(native.MISSING), reason="colofast._C is not built")
# The interpreter computes with NumPy, which warns of the overflows and NaNs that a GPU makes silently.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Route:
    """One way through the kernels, with a device and a dtype that take it."""

    def __init__(self, backend, device, dtype):
        self.backend, self.device, self.dtype = backend, device, dtype

    def make(self, rows, inputs, outputs, bases=8):
        return make(rows, inputs, outputs, bases, self.device, self.dtype)

    def check(self, op, inputs):
        checks.check_against_reference(op, inputs, self.backend)


def force_route(monkeypatch, fused):
    tuned = kernels.tuned
    monkeypatch.setattr(
        kernels,
        "tuned",
        lambda name, *rest: tuned(name, *rest) | ({"fused": fused} if name in kernels.DEFAULTS else {}),
    )


@pytest.fixture(params=[pytest.param("native", marks=needs_native), "fused", "expanded"])
def route(request, device, monkeypatch):
    if request.param == "native":
        return Route("native", torch.device("cpu"), torch.float32)
    force_route(monkeypatch, request.param == "fused")
    return Route("triton", device, torch.float16)


def make(rows, inputs, outputs, bases=8, device="cpu", dtype=torch.float32):
    """x, which reaches past the outer knots, and weights whose spline term is as large as the base term."""
    x = 1.2 * torch.randn(*(rows if isinstance(rows, tuple) else (rows,)), inputs)
    scale = max(inputs, 1) ** -0.5
    weights = (
        scale * torch.randn(outputs, inputs),
        torch.randn(outputs, inputs, bases),
        scale * torch.randn(outputs, inputs),
    )
    return [tensor.to(device, dtype) for tensor in (x, *weights)]


def even_knots(inputs, grid_size=5, order=3, device="cpu"):
    return uniform_knots(grid_size, order, (-1, 1), device=device).repeat(inputs, 1)


def moved_knots(inputs, grid_size=5, order=3, device="cpu"):
    knots = even_knots(inputs, grid_size, order, device)
    return knots + torch.rand_like(knots) * 1.8 / grid_size


@pytest.mark.parametrize("order", [1, 2, 3, 5])
def test_bases_match_scipy(order):
    BSpline = pytest.importorskip("scipy.interpolate").BSpline
    grid, x = moved_knots(1, order=order).double(), torch.linspace(-4, 4, 101).double()
    elements = [BSpline.basis_element(knots, extrapolate=False) for knots in grid[0].unfold(0, order + 2, 1).numpy()]
    expected = torch.stack([torch.from_numpy(element(x.numpy())).nan_to_num() for element in elements], dim=-1)
    torch.testing.assert_close(b_splines(x[:, None], grid, order)[:, 0], expected)


def test_reference_matches_efficient_kans_formulation():
    grid = moved_knots(9)
    plain = partial(efficient_kan, grid=grid)
    checks.check_against_reference(partial(kan_linear, grid=grid), make(20, 9, 5), "torch", plain)


@pytest.mark.parametrize("knots", [even_knots, moved_knots])
@pytest.mark.parametrize(("order", "grid_size"), [(1, 4), (2, 1), (3, 5)])
def test_orders_and_knots(route, order, grid_size, knots):
    op = partial(kan_linear, spline_order=order, grid=knots(37, grid_size, order, route.device))
    route.check(op, route.make((3, 11), 37, 21, grid_size + order))


@pytest.mark.parametrize("backend", [pytest.param("native", marks=needs_native), "triton"])
def test_dtypes(device, dtype, backend):
    device = device if backend == "triton" else "cpu"
    checks.check_against_reference(
        partial(kan_linear, grid=even_knots(37, device=device)), make(33, 37, 21, 8, device, dtype), backend
    )


@needs_native
def test_native_bfloat16():
    checks.check_against_reference(kan_linear, make(33, 37, 21, dtype=torch.bfloat16), "native")


def test_large_grid_over_another_range_without_a_scaler(route):
    route.check(partial(kan_linear, grid_range=(-2, 3)), route.make(33, 5, 21, bases=37)[:3])


def test_several_tiles_each_way(route, monkeypatch):
    monkeypatch.setattr(kernels, "CHUNK_BYTES", 150_000)
    monkeypatch.setattr(kernels, "describe", lambda _: Gpu("any", multiprocessors=16))
    route.check(kan_linear, route.make(270, 69, 67, bases=4))


@needs_native
@pytest.mark.parametrize("instruction_set", ["avx512", "avx2", "portable"])
def test_native_on_any_shape(instruction_set, monkeypatch):
    if instruction_set not in native._C.INSTRUCTION_SETS:
        pytest.skip(f"this processor has no {instruction_set}")
    monkeypatch.setattr(native, "INSTRUCTION_SET", instruction_set)

    def check(rows, inputs, outputs, grid_size, order, knots):
        op = partial(kan_linear, spline_order=order, grid=knots(inputs, grid_size, order))
        checks.check_against_reference(op, make(rows, inputs, outputs, grid_size + order), "native")

    sizes = st.integers(1, 70), st.integers(1, 40), st.integers(1, 150), st.integers(1, 40), st.integers(1, 3)
    given(*sizes, st.sampled_from([even_knots, moved_knots]))(check)()
    check(2100, 35, 9, 5, 3, moved_knots)  # past the largest block of rows
    check(20, 35, 700, 5, 3, moved_knots)  # and of outputs


@needs_native
def test_native_results_do_not_depend_on_the_threads(monkeypatch):
    inputs, results = make(2100, 35, 70), []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(checks.outputs_and_gradients(kan_linear, inputs))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.fixture
def tf32():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = before


def test_tf32_follows_torchs_setting(device, tf32):
    inputs = make(33, 37, 21, device=device)
    exact = checks.outputs_and_gradients(kan_linear, inputs, torch.float64)
    with colofast.backend("triton"), checks.poisoned():
        ours = checks.outputs_and_gradients(kan_linear, inputs)
    for actual, expected in zip(ours[0] + ours[1], exact[0] + exact[1], strict=True):
        assert 1e-5 < checks.relative_error(actual, expected) < 2**-10  # TF32 has 10 bits after the point


@pytest.mark.parametrize("order", [1, 3])
def test_x_on_the_knots(route, order):
    """Intervals are half-open, which shows in the slope at order 1. These knots are exact in fp16."""
    grid = even_knots(5, 4, order, route.device)
    _, *weights = route.make(1, 5, 21, 4 + order)
    route.check(partial(kan_linear, spline_order=order, grid=grid), [grid.T.to(route.dtype), *weights])


def test_repeated_knots(route):
    grid = moved_knots(37, device=route.device)
    grid[:, 4:7] = grid[:, 5:6].clone()
    route.check(partial(kan_linear, grid=grid), route.make(33, 37, 21))


def test_one_moved_knot_is_noticed(route):
    """The write is one that no version counter sees."""
    grid, inputs = even_knots(120, device=route.device), route.make(9, 120, 21)
    inputs[0][:, -1] = 0.1
    with colofast.backend(route.backend):
        before = kan_linear(*inputs, grid=grid)
        grid.data[-1, 6] = 0.05
        change = kan_linear(*inputs, grid=grid) - before
    exact = [tensor.double() for tensor in inputs]
    assert checks.relative_error(change, kan_linear(*exact, grid=grid) - kan_linear(*exact)) < 0.1


@pytest.mark.parametrize("backend", ["torch", pytest.param("native", marks=needs_native)])
def test_knots_may_be_rewritten_before_backward(backend):
    """As DDP does to every buffer, on a second forward pass."""
    grid, inputs = moved_knots(4), checks.leaves(make(5, 4, 3))
    with colofast.backend(backend):
        expected = torch.autograd.grad(kan_linear(*inputs, grid=grid).sum(), inputs)
        y = kan_linear(*inputs, grid=grid)
    grid.add_(0.1)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("knots", [even_knots, moved_knots])
def test_non_finite_x_gives_what_the_reference_gives(route, knots):
    op, inputs = partial(kan_linear, grid=knots(37, device=route.device)), route.make(33, 37, 21)
    for n, value in enumerate([math.nan, math.inf, -math.inf]):
        inputs[0][n, 2 * n] = value
    with colofast.backend(route.backend):
        ours = checks.outputs_and_gradients(op, inputs)
    with colofast.backend("torch"):
        expected = checks.outputs_and_gradients(op, inputs)
    assert ours[0][0].isnan().all(1).tolist() == [True] * 3 + [False] * 30
    torch.testing.assert_close(ours, expected, equal_nan=True, rtol=0.01, atol=0.02)


def test_only_silu_is_left_far_from_the_knots(route):
    x, base, spline, scaler = route.make(33, 37, 21)
    x = torch.where(x > 0, 3.0, -torch.finfo(route.dtype).max).to(route.dtype)
    with colofast.backend(route.backend):
        ours = checks.outputs_and_gradients(kan_linear, [x, base, spline, scaler])
    expected = checks.outputs_and_gradients(lambda x, base: F.linear(F.silu(x), base), [x, base])
    torch.testing.assert_close((ours[0], ours[1][:2]), expected, rtol=0.01, atol=0.02)
    assert not ours[1][2].any()


@pytest.mark.parametrize("scale", [3, 30])
def test_large_inputs(route, scale):
    x, *weights = route.make(33, 37, 21)
    route.check(kan_linear, [scale * x, *weights])


def test_strided_arguments(route):
    inputs = [tensor.transpose(0, 1).contiguous().transpose(0, 1) for tensor in route.make(33, 37, 21)]
    route.check(partial(kan_linear, grid=moved_knots(37, device=route.device).T.contiguous().T), inputs)


def test_rows_past_int32(route):
    x, *weights = route.make(3, 37, 21)
    with colofast.backend(route.backend):
        far = checks.outputs_and_gradients(kan_linear, [checks.spread_past_int32(x), *weights])
        torch.testing.assert_close(far, checks.outputs_and_gradients(kan_linear, [x, *weights]), rtol=0, atol=0)


@pytest.mark.parametrize("sizes", [(0, 5, 3), ((2, 0), 5, 3), (4, 0, 3), (4, 5, 0), ((), 37, 21)], ids=str)
def test_empty_and_unbatched(route, sizes):
    route.check(kan_linear, route.make(*sizes))


def test_rows_are_independent(route):
    x, *weights = route.make((2, 20), 37, 21)
    with colofast.backend(route.backend):
        torch.testing.assert_close(kan_linear(x, *weights)[1], kan_linear(x[1], *weights))


def test_new_weights_are_used_and_old_results_kept(route):
    x, base, spline, scaler = route.make(33, 37, 21)
    with colofast.backend(route.backend):
        first = kan_linear(x, base, spline, scaler)
        base.data.neg_(), scaler.data.neg_()
        torch.testing.assert_close(kan_linear(x, base, spline, scaler), -first)


def test_backward_habits(route):
    checks.check_backward_habits(kan_linear, route.make(33, 37, 21), route.backend)


@pytest.mark.parametrize("wanted", [0, 2])
def test_gradient_of_one_argument(route, wanted):
    inputs = route.make(33, 37, 21)
    route.check(lambda tensor: kan_linear(*inputs_like(inputs, wanted, tensor)), [inputs[wanted]])


def inputs_like(inputs, index, replacement):
    return [replacement if n == index else tensor.to(replacement.dtype) for n, tensor in enumerate(inputs)]


def test_saves_only_its_arguments(route):
    inputs, grid, saved = checks.leaves(route.make(33, 37, 21)), even_knots(37, device=route.device), []
    with colofast.backend(route.backend), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        kan_linear(*inputs, grid=grid)
    assert [tensor.data_ptr() for tensor in saved[:-1]] == [tensor.data_ptr() for tensor in inputs]
    assert torch.equal(saved[-1], grid)


@pytest.mark.parametrize("backend", [pytest.param("native", marks=needs_native), "triton"])
def test_compiles(device, backend):
    device = device if backend == "triton" else "cpu"
    op = partial(kan_linear, grid=moved_knots(5, device=device))
    checks.check_compiles(op, make((2, 3), 5, 4, device=device), backend)


def test_autocast(route):
    inputs = make(33, 37, 21, device=route.device)
    checks.check_against_reference(torch.autocast(route.device.type, torch.float16)(kan_linear), inputs, route.backend)


def physics_loss(x, *weights):
    """A loss on the Laplacian of a layer applied twice, so that its x depends on its own weights."""
    u = kan_linear(kan_linear(x, *weights), *weights)
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    curvature, d_base = torch.autograd.grad(slope.sum(), [x, weights[0]], create_graph=True)
    (direct,) = torch.autograd.grad(u.sum(), weights[1], create_graph=True)
    return curvature + u, d_base, direct


@pytest.mark.parametrize("backend", [pytest.param("native", marks=needs_native), "triton"])
def test_second_derivatives(device, backend):
    inputs = make(9, 4, 4, device=device if backend == "triton" else "cpu")
    checks.check_against_reference(physics_loss, inputs, backend)


def test_function_transforms_and_learned_knots():
    x, *weights = make(3, 4, 2)

    def layer(x):
        return kan_linear(x, *weights)

    jacobian = torch.autograd.functional.jacobian(layer, x)
    torch.testing.assert_close(torch.autograd.functional.jacobian(layer, x, vectorize=True), jacobian)
    torch.testing.assert_close(torch.func.jacfwd(layer)(x), jacobian)
    torch.testing.assert_close(torch.func.vmap(torch.func.jacrev(layer))(x), jacobian.sum(2))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, torch.ones_like(x)))).tangent
    torch.testing.assert_close(tangent, jacobian.sum((2, 3)))
    grid = moved_knots(4).requires_grad_()
    ours, plain = (torch.autograd.grad(op(x, *weights, grid=grid).sum(), grid) for op in (kan_linear, efficient_kan))
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("backend", ["native", "triton"])
def test_a_forced_back_end_says_what_it_cannot_serve(backend):
    inputs = make(3, 4, 2)
    with colofast.backend(backend), pytest.raises(ValueError, match="orders 1 to 3, not 4"):
        kan_linear(*inputs, spline_order=4)
    with colofast.backend(backend), pytest.raises(ValueError, match=r"rows, and x is \(2147483648, 4\)"):
        kan_linear(inputs[0][0].expand(2**31, 4), *inputs[1:])
    torch.testing.assert_close(kan_linear(*inputs, spline_order=4), efficient_kan(*inputs, even_knots(4, 4, 4), 4))


def test_without_the_extension(monkeypatch):
    monkeypatch.setattr(native, "MISSING", "not built")
    monkeypatch.setattr(native, "_C", None)
    inputs = make(3, 4, 2)
    torch.testing.assert_close(kan_linear(*inputs), efficient_kan(*inputs, even_knots(4)))
    with colofast.backend("native"), pytest.raises(ValueError, match="not built"):
        kan_linear(*inputs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.zeros(3, 5)}, r"x is \(3, 5\), but spline_weight \(2, 4, 8\).*\(3, 4\)"),
        ({"x": torch.zeros(())}, r"x is \(\)"),
        ({"base_weight": torch.zeros(4, 2)}, r"base_weight is \(4, 2\).*\(2, 4\)"),
        ({"spline_scaler": torch.zeros(2, 4, 1)}, r"spline_scaler is \(2, 4, 1\)"),
        ({"spline_weight": torch.zeros(2, 32)}, r"spline_weight must be.*\(2, 32\)"),
        ({"spline_order": 8}, "spline_order 8"),
        ({"grid": torch.zeros(4, 11)}, r"grid is \(4, 11\).*\(4, 12\)"),
        ({"grid_range": (1, 1)}, r"grid_range is \(1, 1\)"),
        ({"x": torch.zeros(3, 4).half()}, "x and spline_weight.*float16 and torch.float32"),
        ({"x": torch.zeros(3, 4).long()}, "float32.*int64"),
        ({"spline_scaler": torch.zeros(2, 4).double()}, "base_weight and spline_scaler.*float32 and torch.float64"),
        ({"grid": torch.zeros(4, 12, device="meta")}, "x and grid.*cpu and meta"),
    ],
)
def test_bad_input(changes, message):
    arguments = dict(zip(("x", "base_weight", "spline_weight", "spline_scaler"), make(3, 4, 2), strict=True))
    with pytest.raises(ValueError, match=message):
        kan_linear(**arguments | changes)


@pytest.mark.gpu
@pytest.mark.parametrize("knots", [even_knots, moved_knots])
@pytest.mark.parametrize(
    ("rows", "width"), [(70_001, 64), (16_400, 128), (16_400, 256), (16_400, 320), (8200, 640), (4100, 1280)]
)
def test_real_sizes(device, rows, width, knots):
    """Each class of width, so each tuned configuration; twice, for races."""
    op, inputs = (
        partial(kan_linear, grid=knots(width, device=device)),
        make(rows, width, width, 8, device, torch.bfloat16),
    )
    checks.check_against_reference(op, inputs)
    first, second = (checks.outputs_and_gradients(op, inputs) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [True, False])
def test_activations_past_int32(device, fused, monkeypatch):
    """Far past the grid limit too. Only the last rows get a gradient, so the weights' gradients are theirs alone."""
    force_route(monkeypatch, fused)
    _, *weights = checks.leaves(make(1, 64, 64, 8, device, torch.bfloat16))
    x = torch.randn(2**25 + 64, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    results = []
    for rows in (x, x[-64:]):
        y = kan_linear(rows, *weights)[-64:]
        dx, *gradients = torch.autograd.grad(y.sum(), [rows, *weights])
        results.append([y.clone(), dx[-64:].clone(), *gradients])
    for far, near in zip(*results, strict=True):
        assert checks.relative_error(far, near) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 1280])
def test_graph_replay_follows_the_knots(device, width):
    grid, inputs = even_knots(width, device=device), make(256, width, width, 8, device, torch.bfloat16)
    checks.check_graph_replay(partial(kan_linear, grid=grid), inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a synchronisation would fail the capture
        y = kan_linear(*inputs, grid=grid)
    grid.copy_(moved_knots(width, device=device))
    graph.replay()
    assert checks.relative_error(y, kan_linear(*[tensor.double() for tensor in inputs], grid=grid)) < 0.01


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_second_gpu():
    checks.check_second_gpu(kan_linear, make(33, 37, 21, dtype=torch.float16))
