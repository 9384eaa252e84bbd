"""What holds for every family: the same results, the report, and surviving what users do to models."""

import copy
import io
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.nn.utils import parametrize

import colofast
from colofast.patching.swap import Patched
from tests.patching.subjects import (
    FAMILIES,
    ResearchKAN,
    assert_same,
    diffusers_latte,
    gpt,
    kan,
    latte,
    reasons,
    shallow_svd,
    vq,
)

every_family = pytest.mark.parametrize("family", FAMILIES)


def patched_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, Patched)]


@every_family
@pytest.mark.parametrize("training", [False, True])
def test_outputs_and_gradients_match(family, training):
    plain = family()
    plain.model.train(training)
    assert_same(plain.patched(), plain)


@every_family
def test_parameters_state_and_randomness_are_untouched(family):
    model = family().model
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    random_state = torch.get_rng_state()
    report = colofast.patch(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [layer.name for layer in report.swapped] == patched_names(model)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    torch.testing.assert_close(
        safetensors.torch.load(safetensors.torch.save(model.state_dict())), state, rtol=0, atol=0
    )


@every_family
def test_patching_twice_is_harmless_and_unpatch_undoes_it(family):
    plain = family()
    twin = plain.patched()
    names = patched_names(twin.model)
    again = colofast.patch(twin.model)
    assert again and not again.swapped
    assert [layer.name for layer in again.already_patched] == names
    assert colofast.unpatch(twin.model) == names
    assert list(map(type, twin.model.modules())) == list(map(type, plain.model.modules()))
    assert torch.equal(twin.results()["output"], plain.results()["output"])
    assert colofast.unpatch(twin.model) == []


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@every_family
@pytest.mark.parametrize("clone", [copy.deepcopy, through_torch_save])
def test_copies_stay_patched_and_independent(family, clone):
    plain = family()
    twin = plain.patched()
    copied = twin.using(clone(twin.model))
    names = colofast.unpatch(twin.model)
    assert patched_names(copied.model) == names
    assert_same(copied, plain)


def test_a_new_process_loads_a_pickle_and_patches_without_diffusers():
    script = """
import pickle, sys, colofast
subject, expected = pickle.load(sys.stdin.buffer)
assert (subject() - expected).abs().max() < 1e-4
assert colofast.unpatch(subject.model) and colofast.patch(subject.model).swapped
assert "diffusers" not in sys.modules
"""
    plain = latte()
    plain.model.eval()
    payload = pickle.dumps((plain.patched(), plain().detach()))
    subprocess.run([sys.executable, "-c", script], input=payload, check=True, cwd=Path(__file__).parents[2])


@every_family
def test_casts_loads_and_silent_writes_take_effect(family):
    plain = family()
    twin = plain.patched()
    twin()
    for parameter in plain.model.parameters():
        parameter.data.add_(0.05 * torch.randn_like(parameter))
    twin.model.load_state_dict(plain.model.state_dict())
    assert_same(twin, plain)
    for parameter in (*twin.model.parameters(), *plain.model.parameters()):
        parameter.data.mul_(0.9)
    assert_same(twin.to("cpu", torch.float64), plain.to("cpu", torch.float64))


@pytest.mark.parametrize("family", [kan, latte, diffusers_latte, shallow_svd])
def test_compiles_as_one_graph(family):
    plain = family()
    twin = plain.patched()
    torch.compiler.reset()
    assert_same(twin.using(torch.compile(twin.model, fullgraph=True, backend="aot_eager")), plain)


@pytest.mark.parametrize("family", [kan, latte, shallow_svd])
@pytest.mark.parametrize("patch_first", [False, True])
def test_activation_checkpointing(family, patch_first):
    plain = family()
    twin = plain.patched() if patch_first else plain.copy()
    apply_activation_checkpointing(
        twin.model, check_fn=lambda layer: "Block" in type(layer).__name__ or "grid" in layer._buffers
    )
    colofast.patch(twin.model)
    assert_same(twin, plain)


@pytest.mark.parametrize("family", [kan, latte])
def test_a_model_built_on_meta_is_patched_and_then_loaded(family):
    plain = family()
    with torch.device("meta"):
        empty = family().model
        assert len(colofast.patch(empty).swapped) == len(patched_names(plain.patched().model))
    empty.load_state_dict(plain.copy().model.state_dict(), assign=True)
    assert_same(plain.using(empty), plain)


@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad, partial(torch.autocast, "cpu")])
def test_recognition_does_not_depend_on_the_callers_modes(context):
    model = latte().model
    with context():
        assert not colofast.patch(model).left


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_recognition_does_not_depend_on_the_default_dtype(dtype):
    model = nn.ModuleList([kan().model, latte(depth=2, width=8).model, gpt().model.layers[0], vq().model.encoder])
    expected = colofast.patch(copy.deepcopy(model))
    torch.set_default_dtype(dtype)
    try:
        assert colofast.patch(model) == expected
        assert torch.get_default_dtype() is dtype
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_global_hook_neither_sees_the_trials_nor_hides_an_edit():
    class Doubled(nn.Module):
        def forward(self, x):
            return 2 * ResearchKAN.forward(self, x)

    model, seen = kan().model, []
    model[0].__class__ = Doubled
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: seen.append(module)):
        assert "computes something other" in reasons(colofast.patch(model))["0"]
        assert not seen
        model[1](torch.ones(9))
    assert seen == [model[1]]


def test_a_forward_replaced_before_patching_is_reported(monkeypatch):
    monkeypatch.setattr(ResearchKAN, "forward", lambda self, x: x)
    with pytest.warns(UserWarning, match="replaced its class's forward"):
        colofast.patch(ResearchKAN(2, 2))


def test_patching_nothing_says_briefly_what_was_found_and_what_is_supported():
    kinds = nn.ReLU, nn.ReLU, nn.GELU, nn.Tanh, nn.SiLU, nn.ELU, nn.Mish
    with pytest.warns(UserWarning, match="Nothing was patched"):
        report = colofast.patch(nn.Sequential(*(kind() for kind in kinds * 50)))
    lines = str(report).splitlines()
    assert not report and len(report.left) == 350 and len(lines) <= 6
    assert lines[1] == "It is made of ReLU, GELU, Tanh, SiLU and others."
    assert all(name in str(report) for name in ("Latte", "LlamaGen", "efficient-kan", "AutoencoderKL"))


def test_a_near_miss_is_named():
    layer = nn.Module()
    layer.coef, layer.scale_base, layer.scale_sp, layer.grid = (nn.Parameter(torch.ones(2)) for _ in range(4))
    with pytest.warns(UserWarning, match=r"Module \(0\): it is pykan's layer.*KANLinear"):
        colofast.patch(nn.Sequential(layer))


def test_report_escapes_control_characters():
    text = str(colofast.patch(nn.ModuleDict({"a\x1b[2J\nb": ResearchKAN(2, 2)})))
    assert text.splitlines()[1].startswith(r"  ResearchKAN (a\x1b[2J\nb)")


@pytest.mark.parametrize("function", [colofast.patch, colofast.unpatch])
@pytest.mark.parametrize("value", [None, "model.pt", {"weight": torch.ones(1)}, nn.Linear])
def test_what_is_not_a_model_is_refused(function, value):
    with pytest.raises(ValueError, match=f"torch.nn.Module.*got {type(value).__name__}"):
        function(value)


def test_a_shared_layer_is_swapped_once():
    layer = ResearchKAN(3, 3)
    assert len(colofast.patch(nn.Sequential(layer, layer)).swapped) == 1


def wrap_forward(layer):
    inner = layer.forward
    layer.forward = lambda x: 2 * inner(x)


def test_a_wrapped_forward_is_reported_not_ignored():
    subject = kan()
    wrap_forward(subject.model[0])
    assert "replaced its forward" in reasons(colofast.patch(subject.model))["0"]


def test_unpatch_changes_nothing_if_a_wrapper_holds_the_patched_forward():
    model = kan().patched().model
    wrap_forward(model[2])
    with pytest.raises(ValueError, match="cannot unpatch '2'"):
        colofast.unpatch(model)
    assert patched_names(model) == ["0", "2"]


@pytest.mark.parametrize("patch_first", [False, True])
def test_accelerates_hooks_follow_the_swap(patch_first):
    hooks = pytest.importorskip("accelerate.hooks")
    plain = kan()
    twin = plain.patched() if patch_first else plain.copy()
    hooks.add_hook_to_module(twin.model[0], hooks.ModelHook())
    colofast.patch(twin.model)
    assert twin.model[0]._old_forward.__func__ is type(twin.model[0]).forward is not type(plain.model[0]).forward
    assert_same(twin, plain)
    colofast.unpatch(twin.model)
    assert torch.equal(twin(), plain())


def test_parametrizations_are_kept():
    plain = kan()
    twin = plain.patched()
    for subject in (plain, twin):
        parametrize.register_parametrization(subject.model[0], "base_weight", nn.Tanh())
    assert_same(twin, plain)
    colofast.unpatch(twin.model)
    assert not patched_names(twin.model)
    assert "parametriz" in reasons(colofast.patch(twin.model))["0"]
    parametrize.remove_parametrizations(twin.model[0], "base_weight")
    assert type(twin.model[0]) is ResearchKAN
    torch.testing.assert_close(twin(), plain())
