import copy
import math

import pytest
import torch
from torch import nn

import colofast
from colofast.patching import comparison
from colofast.patching.kan import FusedKAN
from tests.patching.subjects import FAMILIES, ResearchKAN, kan


@pytest.fixture(autouse=True)
def fewest_timings(monkeypatch):
    monkeypatch.setattr(comparison, "_TIMING_SECONDS", 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_reports_small_errors_times_and_memory(family, device):
    subject = family().to(device)
    result = colofast.compare(subject.model, *subject.args, **subject.kwargs)
    assert result.report.swapped
    assert result.device.type == torch.device(device).type
    assert result.forward.gradient_error is None
    assert result.train.gradient_error < 1e-3
    for row in (result.forward, result.train):
        assert row.error < 1e-3
        assert min(row.plain_ms, row.patched_ms, row.plain_peak_mib, row.patched_peak_mib) > 0
        assert f"{row.plain_ms / row.patched_ms:.2f}x" in str(result)


def test_a_wrong_kernel_shows_in_the_errors(monkeypatch):
    layer = ResearchKAN(4, 3)
    colofast.patch(layer)
    right = FusedKAN.forward
    monkeypatch.setattr(FusedKAN, "forward", lambda self, x: 1.25 * right(self, x))
    result = colofast.compare(layer, torch.randn(8, 4))
    assert (result.forward.error, result.train.error, result.train.gradient_error) == pytest.approx(
        [0.25] * 3, abs=1e-4
    )


def test_peak_memory_is_the_most_held_at_once(device, capfd):
    class Temporaries(nn.Module):
        def forward(self, x):
            for _ in range(3):
                pair = x.new_ones(2**18), x.new_ones(2**18)  # 1 MiB each
                del pair
            return x

    result = colofast.compare(Temporaries(), torch.ones(1, device=device))
    assert result.forward.plain_peak_mib == pytest.approx(2, abs=0.01)
    assert "Nothing was patched" in str(result)
    assert capfd.readouterr() == ("", "")


class Restless(nn.Module):
    """Changes everything that a forward pass can: statistics, weights, attributes, its input and the random state."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(ResearchKAN(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), ResearchKAN(4, 4))
        self.calls = 0

    def forward(self, x, generator, fail=False):
        self.calls += 1
        self.layers[0].base_weight.data.mul_(0.9)
        output = self.layers(x.add_(torch.randn(x.shape, generator=generator)))
        if fail:
            raise KeyError("from the model")
        return {"sample": output, "calls": self.calls}


@pytest.mark.parametrize("fail", [False, True])
def test_everything_is_left_as_it_was(fail):
    model, x, generator = Restless(), torch.randn(8, 4), torch.Generator().manual_seed(0)
    colofast.patch(model.layers[3])
    model.layers[1].eval()
    weight = model.layers[0].base_weight
    weight.grad = torch.ones_like(weight)
    weight.register_post_accumulate_grad_hook(lambda parameter: parameter.data.zero_())  # an optimizer in backward

    def snapshot():
        tensors = [*model.state_dict().values(), x, weight.grad, generator.get_state(), torch.get_rng_state()]
        modules = [(type(module), module.training) for module in model.modules()]
        return copy.deepcopy(tensors), (modules, model.calls, [(id(p), p.grad is None) for p in model.parameters()])

    tensors, rest = snapshot()
    if fail:
        with pytest.raises(KeyError, match="from the model"):
            colofast.compare(model, x, generator, fail=True)
    else:
        result = colofast.compare(model, x, generator=generator)
        assert max(result.forward.error, result.train.error, result.train.gradient_error) < 1e-4
    torch.testing.assert_close(snapshot()[0], tensors, rtol=0, atol=0)
    assert snapshot()[1] == rest


def test_a_frozen_model_is_compared_forward_only():
    subject = kan()
    result = colofast.compare(subject.model.requires_grad_(False), *subject.args)
    assert result.train is None
    assert "no output requires a gradient" in str(result)
    assert colofast.compare(subject.model, subject.args[0].requires_grad_()).train.gradient_error < 1e-4


def test_training_is_compared_under_inference_mode_too():
    subject = kan()
    with torch.inference_mode():
        assert colofast.compare(subject.model, subject.args[0] + 1).train.gradient_error < 1e-4


def test_shared_nans_agree_and_new_ones_show():
    finite, broken = torch.tensor([1.0, 2.0]), torch.tensor([1.0, math.nan])
    assert comparison._relative_error([broken], [broken]) == 0
    assert math.isnan(comparison._relative_error([broken], [finite]))


class Silent(nn.Module):
    def forward(self, x):
        return "done"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.sin, "got builtin_function_or_method"),
        (lambda: nn.Linear(2, 2, device="meta"), "got meta"),
        (lambda: nn.LazyLinear(2), "call it once"),
        (Silent, "no tensors"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        colofast.compare(make(), torch.ones(2))


@pytest.mark.parametrize("patched", [False, True])
def test_a_compiled_model_is_compared_and_left_as_it_was(patched):
    model, x = ResearchKAN(4, 3, spline_order=1), torch.randn(8, 4)
    if patched:
        colofast.patch(model)
    cls, parameters, expected = type(model), list(model.parameters()), model(x)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager")
    result = colofast.compare(compiled, x)
    assert result.report and result.forward.error < 1e-5 and result.train.gradient_error < 1e-5
    assert type(model) is cls and list(map(id, compiled.parameters())) == list(map(id, parameters))
    assert all(parameter.grad is None for parameter in parameters)
    torch.testing.assert_close(compiled(x), expected)
