"""An op's way to the card: what a replayed call launches, and what happens where nothing can be compiled."""

import os
import re
import warnings
from unittest import mock

import pytest
import torch

from colofast.cli import main
from colofast.ops import self_check
from tests.null_gpu import run
from tests.ops.cases import CASES

ON_TRITON = [name for name, case in CASES.items() if "triton" in case.kernels]
IN_CI = ("modulated_norm", "residual_add")


def launches_of_four_calls(name):
    """Each launch's kernel, grid, stream and arguments. A pointer is given by its place in an input, if it has one."""
    from triton.backends.nvidia.driver import CudaLauncher

    case, calls, replayed = CASES[name], [], []
    launch = CudaLauncher.__call__

    def describe(value, inputs):
        address = value.data_ptr() if isinstance(value, torch.Tensor) else value
        if type(address) is not int or address < 2**32:
            return repr(value)
        spans = [(number, address - x.data_ptr()) for number, x in enumerate(inputs)]
        return next((span for span in spans if 0 <= span[1] < inputs[span[0]].nbytes), f"fresh {address % 512}")

    for _ in range(4):  # planned, recorded, and replayed twice
        inputs = case.draw("cuda", torch.float16)
        calls.append([])

        def spy(self, x, y, z, stream, function, *rest, inputs=inputs):
            arguments = rest[4:]  # after the metadata and the hooks
            calls[-1].append([function, x, y, z, stream, *(describe(each, inputs) for each in arguments)])
            replayed.append(not any(isinstance(each, torch.Tensor) for each in arguments))
            return launch(self, x, y, z, stream, function, *rest)

        with mock.patch.object(CudaLauncher, "__call__", spy), torch.set_grad_enabled(case.has_gradients):
            result = case.call(*inputs)
            if case.has_gradients:
                sum(y.sum() for y in (result if isinstance(result, tuple) else [result])).backward()
    return calls, any(replayed)


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in IN_CI)) for x in ON_TRITON])
def test_a_replay_launches_what_the_first_call_did(name):
    (first, *later), was_replayed = run(launches_of_four_calls, name).result
    assert later == [first] * 3
    assert was_replayed or name not in IN_CI


def launches_seen_by_a_profiler():
    from triton import knobs

    case, seen = CASES["residual_add"], []
    inputs = [x.detach() for x in case.draw("cuda", torch.float16)]
    for count in range(4):
        if count == 3:
            knobs.runtime.launch_enter_hook.add(seen.append)
        case.call(*inputs)
    return len(seen)


def test_tritons_hooks_see_a_call_that_would_have_been_replayed():
    assert run(launches_seen_by_a_profiler).result == 1


def without_a_compiler(cache):
    os.environ.update(CC="/no/such/compiler", TRITON_CACHE_DIR=cache, XDG_CACHE_HOME=cache)
    case = CASES["modulated_norm"]
    with warnings.catch_warnings(record=True) as caught, mock.patch.object(self_check, "is_enabled", lambda: True):
        warnings.simplefilter("always")
        shapes = [case.call(*case.draw("cuda", torch.float16))[0].shape for _ in range(3)]
    assert main(["info"]) == 0
    return shapes, [str(each.message) for each in caught]


def test_without_a_compiler_the_reference_serves_and_info_says_why(tmp_path):
    outcome = run(without_a_compiler, str(tmp_path))
    shapes, said = outcome.result
    assert shapes == [[2, 3, 16]] * 3
    assert len(said) == 1 and "compiler" in said[0]
    assert re.search(r"triton +unavailable: a kernel cannot run here: .*compiler", outcome.output), outcome.output
