import sys
from functools import partial

import pytest
import torch

import colofast
from colofast.ops import linear_cross_entropy
from colofast.ops.linear_cross_entropy import linear_cross_entropy_ref
from tests import checks

MODULE = sys.modules[linear_cross_entropy.__module__]
backends = pytest.mark.parametrize("backend", ["triton", "torch"])


def make(lead, vocab, device, dtype=torch.float32, scale=1):
    x, weight = torch.randn(*lead, 24).to(device, dtype), torch.randn(vocab, 24).to(device, dtype)
    return [scale * x, weight / 4], torch.randint(vocab, lead, device=device)


@backends
@pytest.mark.parametrize(("lead", "vocab", "scale"), [((2, 5), 300, 1), ((7,), 16384, 30), ((3,), 2, 1)])
def test_matches_cross_entropy_of_all_the_logits(device, dtype, backend, lead, vocab, scale, monkeypatch):
    monkeypatch.setattr(MODULE, "MAX_CHUNK_ROWS", 4)
    inputs, targets = make(lead, vocab, device, dtype, scale)
    op, plain = (partial(function, targets=targets) for function in (linear_cross_entropy, linear_cross_entropy_ref))
    checks.check_against_reference(op, inputs, backend, plain)


def test_holds_one_chunk_of_logits_at_a_time():
    (x, weight), targets = make((2048,), 16384, "cpu")
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        linear_cross_entropy(*checks.leaves([x, weight]), targets).backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 4 * MODULE.CHUNK_LOGITS_CPU <= largest < 4 * 2048 * 16384 / 4


@backends
def test_fp16_under_autocast_survives_a_loss_scale_and_a_common_token(device, backend):
    rows = 8192 if backend == "torch" or device.type == "cuda" else 16  # the interpreter is slow
    (x, weight), targets = make((rows,), 8, device)
    inputs, targets = checks.leaves([x + 20, weight / 50]), torch.zeros_like(targets)
    with colofast.backend(backend), torch.autocast(device.type, torch.float16):
        loss = linear_cross_entropy(*inputs, targets)
    expected = torch.autograd.grad(2**17 * linear_cross_entropy_ref(*inputs, targets), inputs)
    for actual, wanted in zip(torch.autograd.grad(2**17 * loss, inputs), expected, strict=True):
        assert checks.relative_error(actual, wanted) < 2e-3


@backends
def test_frozen_inputs_no_gradients_and_no_rows(device, backend):
    (x, weight), targets = make((5,), 30, device)
    with colofast.backend(backend):
        torch.testing.assert_close(
            linear_cross_entropy(x, weight, targets), linear_cross_entropy_ref(x, weight, targets)
        )
        assert linear_cross_entropy(x[:0], weight, targets[:0]).isnan()
        for trained in x, weight:
            trained.requires_grad_()
            ours, plain = (op(x, weight, targets) for op in (linear_cross_entropy, linear_cross_entropy_ref))
            torch.testing.assert_close(torch.autograd.grad(ours, trained), torch.autograd.grad(plain, trained))
            trained.requires_grad_(False)


def test_backward_habits(device):
    inputs, targets = make((4,), 30, device)
    checks.check_backward_habits(partial(linear_cross_entropy, targets=targets), inputs)


def test_compiles(device):
    inputs, targets = make((4,), 30, device)
    op = partial(linear_cross_entropy, targets=targets)
    with colofast.backend("triton"):
        compiled = torch.compile(op, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
        torch.testing.assert_close(*(checks.outputs_and_gradients(function, inputs) for function in (compiled, op)))


@backends
def test_bad_input(device, backend):
    (x, weight), targets = make((4,), 30, device)
    with colofast.backend(backend):
        for wrong in -1, 30, 2**32:
            assert linear_cross_entropy(x, weight, torch.full_like(targets, wrong)).isnan()
    with pytest.raises(ValueError, match=r"and got \(4, 24\), \(30, 24\), \(3,\)"):
        linear_cross_entropy(x, weight, targets[:3])
    with pytest.raises(ValueError, match="targets be int64"):
        linear_cross_entropy(x, weight, targets.float())
