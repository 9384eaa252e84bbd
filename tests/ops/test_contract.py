"""What plain PyTorch can do, every op with gradients can.

The oracle is the reference in float64, with finite differences for tangents and second derivatives.
Where a kernel cannot serve, `auto` takes the reference, and a forced back end refuses or is right all the same.
"""

import contextlib
from importlib import import_module

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import colofast
from colofast import ops
from colofast.ops import dispatch
from tests.checks import as_tuple, leaves, relative_error
from tests.ops.cases import CASES, B

DIFFERENTIABLE = {name: case for name, case in CASES.items() if case.has_gradients and not case.is_random}
REFERENCES = [(name, "torch") for name in DIFFERENTIABLE]
FORCED = [(name, kernel) for name, case in DIFFERENTIABLE.items() for kernel in case.kernels]
AUTO = [(name, f"auto {kernel}") for name, kernel in FORCED]
# The ways that `auto` alone takes, where a whole kernel would not win.
UNFUSED = [("timestream_attention", "auto triton"), ("group_norm_silu", "auto native")]
ON_A_GPU = [("group_norm_silu", "torch as on a GPU")]
SINGLE, HALF = 1e-4, 3e-2  # the relative error allowed

each_way = pytest.mark.parametrize("way", REFERENCES + FORCED + UNFUSED, ids=" on ".join, indirect=True)
each_choice = pytest.mark.parametrize("way", FORCED + AUTO + ON_A_GPU, ids=" on ".join, indirect=True)


class Way:
    """A case on a back end. "auto triton" is `auto` where it prefers Triton, as on a GPU."""

    def __init__(self, case, route, device):
        self.case, self.backend = case, route.split()[0]
        self.device = torch.device("cpu") if "native" in route else device
        self.inputs = case.draw(self.device)

    def __call__(self, *inputs):
        return as_tuple(self.case.call(*inputs))

    def exact(self, function, inputs):
        """`function` of the inputs in float64, on the reference."""
        with colofast.backend("torch"):
            return function(*[x.detach().double().requires_grad_(x.requires_grad) for x in inputs])

    def slope(self, function, inputs, directions, step=1e-6):
        """The derivative of `function` along `directions`."""
        ahead, behind = (
            self.exact(function, [x.double() + sign * step * d for x, d in zip(inputs, directions, strict=True)])
            for sign in (1, -1)
        )
        return [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]

    @contextlib.contextmanager
    def may_refuse(self):
        try:
            yield
        except ValueError as error:
            if not str(error).startswith(f"the {self.backend} back end cannot serve"):
                raise


@pytest.fixture
def way(request, device, monkeypatch):
    name, route = request.param
    monkeypatch.setenv("COLOFAST_VERIFY", "0")
    if route.startswith("auto"):
        monkeypatch.setattr(dispatch, "_preferred", lambda x: route.split()[1])
    if request.param in ON_A_GPU:
        module = import_module("colofast.ops.group_norm_silu")
        on_rows = module._on_rows

        def few_steps_in_float32(backend, x, *rest):
            return on_rows(backend, x, *rest) if x.dtype == torch.float64 else module._in_few_steps(x, *rest)

        monkeypatch.setattr(module, "_on_rows", few_steps_in_float32)
    dispatch.forget_plans()
    way = Way(CASES[name], route, device)
    with colofast.backend(way.backend):
        yield way
    dispatch.forget_plans()


def assert_right(found, exact, bound=SINGLE):
    errors = [relative_error(*pair) for pair in zip(found, exact, strict=True)]
    assert all(error <= bound for error in errors), errors


def loss_of(outputs):
    """Curved, so that a linear op has a second derivative too, and different for each output."""
    return sum((y.double() / 4 + index).sin().sum() for index, y in enumerate(outputs))


def gradients(outputs, inputs, **options):
    return torch.autograd.grad(loss_of(outputs), [x for x in inputs if x.requires_grad], **options)


def with_gradients(function):
    def both(*inputs):
        outputs = function(*inputs)
        return *outputs, *gradients(outputs, inputs)

    return both


def random_like(inputs):
    return tuple(torch.randn_like(x) for x in inputs)


def test_every_op_has_a_case_that_lists_its_kernels():
    assert {name.split()[0] for name in CASES} == dispatch.OPS.keys()
    for name, case in CASES.items():
        if "decode" in name or name == "cached_attention":  # they reach their op only on a GPU
            continue
        calls = []
        with colofast.backend("torch"), dispatch.observing(lambda *call, calls=calls: calls.append(call)):
            outputs = as_tuple(case.call(*case.draw("cpu")))
        called, op, arguments = calls[0]
        assert called == name.split()[0]
        assert any(y.requires_grad for y in outputs) == case.has_gradients, name
        assert not case.has_gradients or set(op.ways(*arguments).backends) == set(case.kernels), name


@each_way
def test_outputs_and_gradients(way):
    assert_right(with_gradients(way)(*way.inputs), way.exact(with_gradients(way), way.inputs))


@each_choice
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_forward_mode(way, mode):
    tangents = random_like(way.inputs)
    exact = way.slope(way, way.inputs, tangents)
    with way.may_refuse(), mode():
        assert_right(torch.func.jvp(way, tuple(way.inputs), tangents)[1], exact)
    with way.may_refuse(), mode(), forward_ad.dual_level():
        outputs = way(*map(forward_ad.make_dual, way.inputs, tangents))
        assert_right([forward_ad.unpack_dual(y).tangent for y in outputs], exact)


def check_second_derivatives(way, function, inputs):
    directions = [torch.randn_like(x) * x.requires_grad for x in inputs]
    trained = [(x, direction) for x, direction in zip(inputs, directions, strict=True) if x.requires_grad]

    def first(*given):
        return gradients(way(*given), given)

    found = gradients(function(*inputs), inputs, create_graph=True)
    assert_right(found, way.exact(first, inputs))
    assert_right(torch.autograd.grad(found, *zip(*trained, strict=True)), way.slope(first, inputs, directions))


@each_way
def test_second_derivatives(way):
    check_second_derivatives(way, way, way.inputs)


@each_way
def test_second_derivatives_with_a_frozen_input(way):
    """A backward pass saves less then."""
    way.inputs[0].requires_grad_(len(way.inputs) == 1)
    check_second_derivatives(way, way, way.inputs)


@each_choice
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_vmap_over_each_input(way, mode):
    for index, x in enumerate(way.inputs):

        def of_one(x, *inputs, index=index):
            return way(*inputs[:index], x, *inputs[index + 1 :])

        stacked = torch.stack([x, x.flip(-1) / 2])
        exact = zip(*(way.exact(of_one, [each, *way.inputs]) for each in stacked), strict=True)
        with way.may_refuse(), mode():
            found = torch.vmap(lambda x, f=of_one: f(x, *way.inputs), randomness="same")(stacked)
            assert_right(found, [torch.stack(each) for each in exact])


@each_choice
def test_functional_gradients(way):
    with way.may_refuse():
        found = torch.func.grad(lambda inputs: loss_of(way(*inputs)))(way.inputs)
        assert_right(found, way.exact(lambda *given: gradients(way(*given), given), way.inputs))


@each_way
def test_batched_gradients(way):
    outputs = way(*way.inputs)
    grads = [torch.randn(2, *y.shape, device=y.device) for y in outputs]

    def one_by_one(*inputs):
        rows = [torch.autograd.grad(way(*inputs), inputs, [g[row].double() for g in grads]) for row in range(2)]
        return [torch.stack(each) for each in zip(*rows, strict=True)]

    exact = way.exact(one_by_one, way.inputs)
    assert_right(torch.autograd.grad(outputs, way.inputs, grads, retain_graph=True, is_grads_batched=True), exact)
    with way.may_refuse():
        assert_right(torch.vmap(lambda *each: torch.autograd.grad(outputs, way.inputs, each))(*grads), exact)


@pytest.mark.parametrize(
    "way",
    FORCED + UNFUSED + [pytest.param(each, marks=pytest.mark.slow) for each in REFERENCES],
    ids=" on ".join,
    indirect=True,
)
def test_compile(way):
    torch.compiler.reset()
    compiled = torch.compile(way.case.call, fullgraph=True, backend="aot_eager")
    found = with_gradients(lambda *inputs: as_tuple(compiled(*inputs)))(*way.inputs)
    assert_right(found, way.exact(with_gradients(way), way.inputs))


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)


@each_choice
def test_export_with_a_dynamic_batch(way):
    batch = torch.export.Dim("batch")
    dynamic = [{0: batch} if shape[0] == B else None for shape in way.case.shapes]
    with way.may_refuse():
        program = torch.export.export(Calls(way), (way.inputs,), dynamic_shapes=[dynamic])
        assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten"}
        exported = program.module()
        for size in 1, 5:
            inputs = way.case.draw(way.device, batch=size)
            found = with_gradients(lambda *given: exported(list(given)))(*inputs)
            assert_right(found, way.exact(with_gradients(way), inputs))


@pytest.mark.parametrize("rule", ["paper", "released"])
def test_sat_mask_exports_with_a_dynamic_length(rule):
    def both(x):
        return ops.sat_rates(x, segment=4, rule=rule), ops.sat_mask(x, segment=4, p_max=0.9, rule=rule)

    dynamic = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    exported = torch.export.export(Calls(both), ([torch.randn(2, 9, 8)],), dynamic_shapes=[[dynamic]]).module()
    for length in 1, 3, 4, 7, 16, 19:
        x = torch.randn(3, length, 8)
        with torch.random.fork_rng([]):
            found = exported([x])
        with colofast.backend("torch"):
            torch.testing.assert_close(found, both(x))


@pytest.mark.parametrize("way", [(name, "triton") for name, case in CASES.items() if case.is_random], indirect=True)
def test_a_differentiated_backward_pass_drops_what_the_kernel_dropped(way):
    outputs = way(*way.inputs)
    usual = gradients(outputs, way.inputs, retain_graph=True)
    assert_right(gradients(outputs, way.inputs, create_graph=True), usual)
    assert (usual[-1] == 0).any()


@each_way
def test_reentrant_checkpointing(way):
    loss_of(checkpoint(way, *way.inputs, use_reentrant=True)).backward()
    assert_right([x.grad for x in way.inputs], way.exact(lambda *given: gradients(way(*given), given), way.inputs))


@each_way
def test_checkpointing_with_second_derivatives(way):
    """The second backward pass goes through the op in the ordinary way."""
    check_second_derivatives(way, lambda *inputs: checkpoint(way, *inputs, use_reentrant=False), way.inputs)


@each_way
def test_autocast(way):
    exact = way.exact(with_gradients(way), way.inputs)
    with way.may_refuse() if way.backend == "native" else contextlib.nullcontext():  # most C++ is float32 alone
        with torch.autocast(way.device.type, torch.float16):
            outputs = way(*way.inputs)
        assert_right([*outputs, *gradients(outputs, way.inputs, retain_graph=True)], exact, HALF)
        assert_right([*outputs, *gradients(outputs, way.inputs, create_graph=True)], exact, HALF)


@each_way
def test_a_half_default_dtype_changes_nothing(way):
    exact = way.exact(with_gradients(way), way.inputs)
    torch.set_default_dtype(torch.float16)
    try:
        found = with_gradients(way)(*way.inputs)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_right(found, exact)
    assert {y.dtype for y in found} == {torch.float32}


@each_choice
def test_meta_tensors(way):
    exact = way.exact(with_gradients(way), way.inputs)
    with way.may_refuse():
        found = with_gradients(way)(*leaves([x.to("meta") for x in way.inputs]))
        assert [(y.shape, y.is_meta) for y in found] == [(y.shape, True) for y in exact]
