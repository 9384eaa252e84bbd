"""Latte, Endora and DiT as released."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import colofast
from bench.rivals import released_latte
from bench.rivals.released_latte import Endora, Latte, Parts, _denoise
from tests.patching.look_alikes import JointEndora, JointLatte
from tests.patching.subjects import Subject, assert_same, calls, dit, endora, latte, latte_img, reasons


@pytest.fixture
def transposes(monkeypatch):
    """Runs a subject, and returns how many times it swapped the axes of its tokens."""

    def count(subject):
        swaps, real = [], released_latte.swap_sequence_axis
        with monkeypatch.context() as patcher:
            patcher.setattr(released_latte, "swap_sequence_axis", lambda *args: swaps.append(1) or real(*args))
            subject()
        return len(swaps)

    return count


def test_matches_the_released_code(shared, transposes):
    case = load_file(shared / "conformance" / "latte.safetensors")
    model = Latte(width=144, heads=2, depth=4, size=8, frames=6, classes=3).eval()
    model.load_state_dict(torch.load(shared / "conformance" / "latte.pt", weights_only=True)["ema"])
    plain = Subject(model, (case["latents"], case["timesteps"], case["labels"]))
    for subject, expected_transposes in ((plain, 4), (plain.patched(), 0)):
        assert (subject() - case["output"]).norm() < 1e-4 * case["output"].norm()
        assert transposes(subject) == expected_transposes


@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    cls=st.sampled_from([Latte, Endora]),
    batch=st.integers(1, 3),
    frames=st.integers(1, 5),
    size=st.sampled_from([2, 6]),
    heads=st.integers(1, 3),
    classes=st.sampled_from([0, 4]),
)
def test_any_size_matches(cls, batch, frames, size, heads, classes):
    plain = latte(cls, batch=batch, frames=frames, size=size, width=12, heads=heads, classes=classes)
    assert_same(plain.patched(), plain)


@pytest.mark.parametrize("family", [latte, endora])
def test_every_fused_op_is_used(family, monkeypatch, transposes):
    twin = family().patched()
    names = ("timestream_attention_packed", "value_embed_attention_packed", "modulated_norm", "gelu_mlp")
    temporal, spatial, norms, mlps = (calls(monkeypatch, name) for name in names)
    assert transposes(twin) == 0
    assert temporal == [(2, 3, 4, 3, 2, 32)] * 2
    assert (len(spatial), len(norms), len(mlps)) == (2, 8, 4)


def test_endoras_positional_arguments(transposes):
    subject = latte(Endora)
    plain = Subject(subject.model, (*subject.args, None, [], "type0", subject.kwargs["y"]))
    assert_same(plain.patched(), plain)
    assert transposes(plain.patched()) == 0


def test_endoras_image_features_take_its_own_loop():
    plain = endora()
    plain.kwargs = {"attentions": torch.randn(6, 4, 384), "special_list": [1], "mode": "type2"}
    assert_same(plain.patched(), plain)


def test_mistaken_calls_fail_as_they_did():
    twin = latte().patched()
    (x, t), y = twin.args, twin.kwargs["y"]
    with pytest.raises(TypeError, match="unexpected keyword argument 'label'"):
        twin.model(x, t, label=y)
    with pytest.raises(TypeError, match="multiple values"):
        twin.model(x, t, y, y=y)
    with pytest.raises((RuntimeError, ValueError)):
        twin.model(x[:, :2], t, y)


class LowRank(nn.Module):
    """A hand-written adapter that exposes its base's weights, and mixes along the sequence."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias
        self.down, self.up = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x).cumsum(1))


def adapt_by_hand(model):
    model.blocks[1].attn.qkv, model.blocks[1].mlp.fc1 = map(
        LowRank, (model.blocks[1].attn.qkv, model.blocks[1].mlp.fc1)
    )


def adapt_with_peft(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["qkv", "fc1", "fc2"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model)


def hook(name):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda module, args, out: out.cumsum(1) / 2)


def setting(name, attribute, value):
    return lambda model: setattr(model.get_submodule(name), attribute, value)


CHANGES = {  # each with the number of transposes that it brings back
    "peft": (adapt_with_peft, 0),
    "own adapter": (adapt_by_hand, 4),
    "hook on a block": (hook("blocks.1"), 4),
    "hook on a norm": (hook("blocks.3.norm2"), 4),
    "hook on a linear": (hook("blocks.1.attn.qkv"), 4),
    "hook on attention weights": (hook("blocks.0.attn.attn_drop"), 0),
    "hook on an activation": (hook("blocks.0.mlp.act"), 0),
    "hook on a spatial linear": (hook("blocks.2.mlp.fc2"), 0),
    "attention dropout": (setting("blocks.1.attn.attn_drop", "p", 0.3), 4),
    "output dropout": (setting("blocks.1.attn.proj_drop", "p", 0.3), 4),
    "mlp dropout": (setting("blocks.0.mlp.drop1", "p", 0.3), 0),
    "another scale": (setting("blocks.1.attn", "scale", 1.0), 0),
    "another eps": (setting("blocks.1.norm1", "eps", 0.5), 0),
    "another activation": (setting("blocks.0.mlp", "act", nn.ReLU()), 0),
    "affine norm": (lambda model: setattr(model.blocks[1], "norm1", nn.RMSNorm(64)), 4),
    "flash": (setting("blocks.1.attn", "attention_mode", "flash"), 4),
}


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_what_users_add_is_respected(name, patch_first, transposes):
    change, expected_transposes = CHANGES[name]
    plain = latte()
    twin = plain.patched() if patch_first else plain.copy()
    for subject in (plain, twin):
        torch.manual_seed(1)
        change(subject.model)
    colofast.patch(twin.model)
    assert_same(twin, plain)
    assert transposes(twin) == expected_transposes


def test_dropout_costs_nothing_in_evaluation(transposes):
    plain = latte()
    plain.model.eval().blocks[1].attn.attn_drop.p = 0.3
    assert transposes(plain.patched()) == 0


@pytest.mark.parametrize("mode", ["flash", "xformers"])
def test_other_attention_modes_are_left_and_the_rest_is_fused(mode):
    report = colofast.patch(latte(mode=mode).model)
    assert repr(mode) in reasons(report)["blocks.0.attn"]
    assert "transposes stay" in reasons(report)[""]
    assert {layer.kind for layer in report.swapped} == {"Block", "Mlp"}


def test_attention_that_takes_a_mask_is_left():
    class Masked(nn.Module):
        def forward(self, x, mask=None):
            return released_latte.Attention.forward(self, x)

    model = latte().model
    model.blocks[0].attn.__class__ = Masked
    assert reasons(colofast.patch(model)) == {"blocks.0.attn": "its forward takes (x, mask), not (x)"}


def test_a_model_inside_pefts_wrapper_is_patched_whole(transposes):
    peft = pytest.importorskip("peft")
    plain = latte(depth=28, width=8)
    plain.model = peft.get_peft_model(plain.model, peft.LoraConfig(target_modules=["qkv"], init_lora_weights=False))
    twin = plain.copy()
    assert not colofast.patch(twin.model).left
    assert_same(twin, plain)
    assert transposes(twin) == 0


class Reordered(Parts):
    def forward(self, x, t, y=None, use_fp16=False):
        self.blocks = self.blocks[::-1]
        output = _denoise(self, x, t, y, use_fp16, {})
        self.blocks = self.blocks[::-1]
        return output


class Flagged(Parts):
    residual = False

    def forward(self, x, t, y=None, use_fp16=False):
        return _denoise(self, x, t, y, use_fp16, {}) + (x.mean() if self.residual else 0)


class Checkpointed(Parts):
    def forward(self, x, t, y=None, use_fp16=False):
        return checkpoint(_denoise, self, x, t, y, use_fp16, {}, use_reentrant=False)


class Decorated(Parts):
    forward = torch.autocast("cpu", enabled=False)(Latte.forward)


class Unlabelled(Parts):
    def forward(self, x, t):
        return _denoise(self, x, t, None, False, {})


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (Reordered, "computes something other"),
        (Flagged, "uses residual"),
        (Checkpointed, "uses checkpoint"),
        (Decorated, "decorated"),
        (Unlabelled, "does not take y"),
    ],
)
def test_a_fork_keeps_its_own_loop_over_fused_blocks(cls, reason):
    plain = latte(cls, classes=0)
    twin = plain.copy()
    report = colofast.patch(twin.model)
    assert list(reasons(report)) == [""]
    assert reason in reasons(report)[""]
    assert_same(twin, plain)


@pytest.mark.parametrize(("cls", "classes"), [(JointLatte, 3), (JointLatte, 0), (JointEndora, 3)])
def test_joint_models_train_on_images_and_sample_videos_without_transposes(cls, classes, transposes):
    plain = latte_img(cls, classes=classes)
    twin = plain.patched()
    assert_same(twin, plain)
    assert (transposes(plain), transposes(twin)) == (4, 0)
    sampling = Subject(plain.model.eval(), (plain.args[0][:, :3], plain.args[1]), {"y": plain.kwargs.get("y")})
    assert_same(sampling.using(twin.model.eval()), sampling)
    assert transposes(sampling.using(twin.model)) == 0


@pytest.mark.parametrize(("mode", "expected_transposes"), [("type_cnn", 0), ("type0", 4)])
def test_joint_endora_returns_its_features(mode, expected_transposes, transposes):
    plain = latte_img(JointEndora, classes=0)
    plain.kwargs |= {"attentions": list(torch.randn(2, 5, 64, 6)), "special_list": [1], "mode": mode}
    twin = plain.patched()
    torch.testing.assert_close(*(each.model(*each.args, **each.kwargs) for each in (twin, plain)), rtol=1e-4, atol=1e-4)
    assert transposes(twin) == expected_transposes


DIT_CHANGES = {  # each with the number of attentions that stay fused
    "none": (lambda model: None, 2),
    "adapter": (lambda model: setattr(model.blocks[0].attn, "qkv", LowRank(model.blocks[0].attn.qkv)), 2),
    "norm": (setting("blocks.0.attn", "q_norm", nn.LayerNorm(8)), 1),
    "hook": (hook("blocks.0.attn.k_norm"), 1),
    "dropout": (setting("blocks.0.attn.attn_drop", "p", 0.3), 1),
    "scale": (setting("blocks.0.attn", "scale", 1.0), 1),
}


@pytest.mark.parametrize("name", DIT_CHANGES)
def test_dits_attention_is_fused_unless_something_would_notice(name, monkeypatch):
    change, expected = DIT_CHANGES[name]
    plain = dit()
    twin = plain.patched()
    for subject in (plain, twin):
        torch.manual_seed(1)
        change(subject.model)
    fused = calls(monkeypatch, "value_embed_attention_packed")
    assert_same(twin, plain)
    assert len(fused) == expected


def test_dits_attention_still_takes_a_mask():
    plain, x, mask = dit(), torch.randn(2, 5, 16), torch.randn(5, 5)
    assert torch.equal(*(each.model.blocks[0].attn(x, attn_mask=mask) for each in (plain.patched(), plain)))
