"""The tolerance rule, and the checks that every op gets. `op` is a public op and `inputs` its positional tensors."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import colofast

FLOOR = {torch.float32: 2e-6, torch.float16: 2e-4, torch.bfloat16: 2e-3}


def relative_error(actual, expected):
    """‖actual - expected‖ / ‖expected‖, or the absolute error where the exact answer is zero."""
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape
    size = expected.norm().item()
    return (actual - expected).norm().item() / (size if size > 1e-9 else 1.0)


def assert_as_accurate(ours, plain, exact, factor=2, name="output"):
    """Against float64, our error is at most `factor` times plain PyTorch's in the same dtype. NaN fails."""
    assert ours.dtype == plain.dtype, name
    error, allowed = relative_error(ours, exact), factor * relative_error(plain, exact) + FLOOR[ours.dtype]
    assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


@contextmanager
def poisoned():
    """Make torch.empty return NaN, so that an element that no kernel wrote cannot pass."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def as_tuple(outputs):
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)


def leaves(inputs, dtype=None):
    return [x if x is None else x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]


def outputs_and_gradients(op, inputs, dtype=None):
    inputs = leaves(inputs, dtype)
    outputs = as_tuple(op(*inputs))
    generator = torch.Generator().manual_seed(1)
    # Rounded to bfloat16, so that every dtype gets exactly the same incoming gradient.
    grads = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]
    return outputs, torch.autograd.grad(outputs, [x for x in inputs if x is not None], grads)


def check_against_reference(op, inputs, backend="triton", plain=None):
    """Values and gradients on `backend` obey the tolerance rule. `plain` stands in for the op's own reference."""
    with colofast.backend(backend), poisoned():
        ours = outputs_and_gradients(op, inputs)
    with colofast.backend("torch"):
        same_dtype = outputs_and_gradients(plain or op, inputs)
        exact = outputs_and_gradients(plain or op, inputs, torch.float64)
    for part, (kind, factor) in enumerate([("output", 2), ("gradient", 3)]):
        for index, results in enumerate(zip(ours[part], same_dtype[part], exact[part], strict=True)):
            assert_as_accurate(*results, factor, f"{kind} {index}")


def check_backward_habits(op, inputs, backend="triton"):
    """Backward takes an expanded gradient, repeats exactly over a retained graph, and writes to nothing it is given."""
    inputs = leaves(inputs)
    given = [x for x in inputs if x is not None]
    with colofast.backend(backend):
        outputs = as_tuple(op(*inputs))
    ones = [torch.ones_like(y) for y in outputs]
    watched = [*given, *outputs, *ones]
    before = [x.detach().clone() for x in watched]
    first = torch.autograd.grad(outputs, given, ones, retain_graph=True)
    second = torch.autograd.grad(outputs, given, ones, retain_graph=True)
    expanded = torch.autograd.grad(sum(y.sum() for y in outputs), given)
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    torch.testing.assert_close(expanded, first, rtol=0, atol=0)
    torch.testing.assert_close(watched, before, rtol=0, atol=0)


class RecordCustomOps(TorchDispatchMode):
    """Collects (op, args) for each colofast op that runs."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "colofast":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


def check_compiles(op, inputs, backend="triton"):
    """The op traces whole with the same results, and the custom ops under it pass opcheck."""
    torch.compiler.reset()
    compiler = "inductor" if inputs[0].is_cuda else "aot_eager"
    with colofast.backend(backend):
        expected = outputs_and_gradients(op, inputs)
        actual = outputs_and_gradients(torch.compile(op, fullgraph=True, backend=compiler), inputs)
        with RecordCustomOps() as recorded:
            op(*leaves(inputs))
    torch.testing.assert_close(actual, expected)
    assert recorded.calls
    for func, args in recorded.calls:
        fresh = [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in args]
        torch.library.opcheck(func, tuple(fresh))


def check_graph_replay(op, inputs):
    """A captured call follows new values in its inputs, and gives the same bits on every replay."""
    with colofast.backend("triton"), torch.no_grad():
        op(*inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = op(*inputs)
        for x in inputs:
            x.normal_()
        expected = op(*inputs)
    for _ in range(10):
        graph.replay()
        torch.testing.assert_close(outputs, expected, rtol=0, atol=0)


def check_second_gpu(op, inputs):
    """Tensors on cuda:1 are served there while cuda:0 is current."""
    with torch.cuda.device(0):
        check_against_reference(op, [x.to("cuda:1") for x in inputs])


def spread_past_int32(x, dim=0):
    """`x` with a stride along `dim` that puts its last slice 2³¹ elements in. Only the pages in use are touched."""
    strides = list(x.contiguous().stride())
    strides[dim] = -(-(2**31) // (x.shape[dim] - 1) // 16) * 16
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)
