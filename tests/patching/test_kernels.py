"""Patched models on the kernels themselves, held to the tolerance rule against the plain model."""

import contextlib

import pytest
import torch

import colofast
from tests.checks import RecordCustomOps, assert_as_accurate
from tests.patching.subjects import Subject, diffusers_latte, kan, latte


def small_latte():
    return latte(depth=2, width=144)  # heads of 72, as released


def small_diffusers_latte():
    return diffusers_latte(num_layers=1, size=(4, 4))


every_family = pytest.mark.parametrize("family", [kan, small_latte, small_diffusers_latte])


def assert_within_rule(patched, plain, context=contextlib.nullcontext):
    def flat(subject):
        results = subject.results()
        output, x = results.pop("output"), results.pop("x")
        return output, x, torch.cat([gradient.flatten() for gradient in results.values() if gradient is not None])

    exact = flat(plain.to(plain.args[0].device, torch.float64))
    with context():
        ours, theirs = flat(patched), flat(plain)
    for name, factor, *results in zip(("output", "x", "weights"), (2, 3, 3), ours, theirs, exact, strict=True):
        assert_as_accurate(*results, factor, name)


@every_family
def test_on_triton(family, device, dtype):
    plain = family().to(device, dtype)
    patched = plain.patched()
    with colofast.backend("triton"):
        assert_within_rule(patched, plain)


@every_family
def test_the_kernels_are_reached(family, device):
    with colofast.backend("triton"), torch.no_grad(), RecordCustomOps() as recorded:
        family().patched().to(device)()
    assert recorded.calls


@every_family
def test_under_autocast(family, device):
    plain = family().to(device)
    assert_within_rule(plain.patched(), plain, lambda: torch.autocast(device.type, torch.bfloat16))


def test_lattes_use_fp16(device):
    subject = small_latte().to(device)
    plain = Subject(subject.model.half().eval(), subject.args, {**subject.kwargs, "use_fp16": True})
    exact = plain.to(device, torch.float64)
    exact.kwargs = subject.kwargs
    assert_as_accurate(plain.patched()(), plain(), exact())


@pytest.mark.gpu
@every_family
def test_compiled_on_a_gpu(family, device):
    plain = family().to(device, torch.float16)
    plain.model.eval()  # in training, inductor would drop other labels than eager does
    patched = plain.patched()
    torch.compiler.reset()
    patched.model.compile(fullgraph=True)
    assert_within_rule(patched, plain)
