"""Stable Video Diffusion's UNet. `test_patch` and `test_distributed` hold it to what every family promises."""

import copy
from collections import Counter

import pytest
import torch
from diffusers import UNetSpatioTemporalConditionModel
from diffusers.models.attention_processor import AttnProcessor
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import colofast
from bench.rivals.svd import random_unet
from colofast.patching.svd.unet import ClipCache, block_widths, run_unet
from colofast.sampling.graphs import TRACEABLE_PACKAGES, GraphCache
from tests import checks
from tests.patching.subjects import Subject, assert_same, calls, reasons, shallow_svd, svd
from tests.patching.test_autoencoder import CountOps
from tests.patching.test_kernels import assert_within_rule

FOUR_LEVELS = {  # with no attention at the finest, which would take a CPU seconds
    "down_block_types": ("DownBlockSpatioTemporal", "CrossAttnDownBlockSpatioTemporal") * 2,
    "up_block_types": ("CrossAttnUpBlockSpatioTemporal", "UpBlockSpatioTemporal") * 2,
    "block_out_channels": (32, 32, 64, 64),
    "num_attention_heads": (1, 2, 2, 2),
}


def assert_exact(patched, plain):
    """In float64, where a rewrite that is exact leaves nothing but rounding."""
    actual, expected = (subject.to("cpu", torch.float64).results() for subject in (patched, plain))
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8)


@settings(max_examples=5)
@given(st.integers(1, 3), st.integers(1, 5), st.integers(1, 6), st.integers(1, 6), st.integers(1, 3))
def test_any_size_and_context(batch, frames, height, width, tokens):
    plain = svd(batch=batch, frames=frames, size=(height, width), tokens=tokens)
    assert_exact(plain.patched(), plain)


@pytest.mark.parametrize("tokens", [1, 3])
def test_deeper_blocks(tokens):
    plain = svd(tokens=tokens, size=(2, 4), layers_per_block=2, transformer_layers_per_block=2)
    assert_exact(plain.patched(), plain)


def test_640x480_through_four_levels():
    plain = svd(batch=1, frames=3, size=(60, 80), **FOUR_LEVELS)  # 15 rows halve to 8
    assert_same(plain.patched(), plain)


def test_gradients_reach_the_conditions():
    plain = svd().to("cpu", torch.float64)
    found = [
        checks.outputs_and_gradients(lambda *args, unet=unet: unet(*args).sample, plain.args)
        for unet in (plain.patched().model, plain.model)
    ]
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-5)  # diffusers embeds time in fp32


@pytest.mark.parametrize("timestep", [3, 0.25, torch.tensor(0.5), torch.tensor([7])], ids=repr)
def test_every_form_of_timestep(timestep):
    plain = shallow_svd()
    plain.args = plain.args[0], timestep, *plain.args[2:]
    torch.testing.assert_close(plain.patched()(), plain())


def test_kernels_obey_the_tolerance_rule(device, dtype):
    plain = shallow_svd(batch=1, frames=2, size=(2, 3)).to(device, dtype)
    for module in plain.model.modules():
        if isinstance(module, nn.GroupNorm):
            module.num_groups = 2  # the interpreter runs a program for each group
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), colofast.backend("triton"):
        assert_within_rule(plain.patched(), plain)


def test_under_autocast(device):
    plain = svd().to(device)
    assert_within_rule(plain.patched(), plain, lambda: torch.autocast(device.type, torch.bfloat16))


def test_a_cached_step_copies_nothing_and_leaves_no_separate_pass(device):
    subject = svd(size=(2, 2)).to(device).patched()
    for module in subject.model.modules():
        if isinstance(module, nn.GroupNorm):
            module.num_groups = 1
    sample, timestep, context, ids = subject.args
    cache = ClipCache(context)
    with torch.no_grad():
        with colofast.backend("torch"):  # laid out as for a GPU
            run_unet(subject.model, sample, timestep, cache, ids)
        with colofast.backend("triton"), CountOps() as seen:
            run_unet(subject.model, sample, timestep, cache, ids)
    layers = Counter(type(layer).__name__ for layer in subject.model.modules())
    assert seen.counts["group_norm_silu"] == layers["GroupNorm"]
    assert seen.counts["blend"] == layers["AlphaBlender"]
    assert seen.counts["linear_geglu"] == layers["GEGLU"]
    assert seen.counts["attention"] == layers["Attention"] // 2
    separate = {"native_group_norm", "native_layer_norm", "gelu", "sigmoid", "upsample_nearest2d"}
    assert not {*separate, "_local_scalar_dense"} & set(seen.counts)
    assert seen.counts["clone"] + seen.counts["_to_copy"] <= 6  # at the two ends, and none in a layer


def add_lora(unet, targets, dropout=0.0):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    # At peft's default alpha, random adapters outweigh the model, and diffusers' own fp32 gradients are 6e-5 off.
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=targets, init_lora_weights=False, lora_dropout=dropout)
    peft.inject_adapter_in_model(config, unet)


def lora_on_attention(unet):
    add_lora(unet, ["to_q", "to_k", "to_v", "to_out.0"])


def lora_on_the_rest(unet):
    add_lora(unet, ["proj", "net.2", "proj_in", "proj_out", "time_emb_proj", "conv", "conv1", "conv2", "conv_shortcut"])


def lora_with_dropout(unet):
    add_lora(unet, ["to_v", "to_out.0", "conv2"], dropout=0.5)
    unet.train()


def tuned_norms(unet):
    """PEFT's wrapper shows the original's weights, and computes with those of its own copy."""
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LNTuningConfig(target_modules=["norm3"]), unet)
    for parameter in unet.parameters():
        if parameter.requires_grad:
            parameter.data.mul_(2)


def loop_the_clip(unet):
    for layer in unet.modules():
        if isinstance(layer, nn.Conv3d):
            layer.padding_mode = "circular"


def other_mixers(unet):
    resnets = unet.mid_block.resnets
    resnets[0].time_mixer.merge_strategy = "fixed"
    resnets[1].time_mixer.switch_spatial_to_temporal_mix = True
    unet.mid_block.attentions[0].time_mixer.switch_spatial_to_temporal_mix = True


def unusual_layers(unet):
    unet.mid_block.resnets[0].spatial_res_block.output_scale_factor = 2
    unet.mid_block.resnets[1].temporal_res_block.nonlinearity = nn.Tanh()
    unet.mid_block.attentions[0].temporal_transformer_blocks[0].is_res = False


def other_processor(unet):
    unet.set_attn_processor(AttnProcessor())


def chunked_feed_forward(unet):
    unet.enable_forward_chunking()


def checkpointing(unet):
    unet.enable_gradient_checkpointing()


@pytest.mark.parametrize(
    ("change", "stays_fused"),
    [
        (lora_on_attention, True),
        (lora_on_the_rest, True),
        (loop_the_clip, True),
        (other_mixers, True),
        (chunked_feed_forward, True),
        (checkpointing, True),
        (lora_with_dropout, False),
        (tuned_norms, False),
        (unusual_layers, False),
        (other_processor, False),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_changes_made_after_patching_apply(monkeypatch, change, stays_fused):
    plain = svd()
    patched, blends = plain.patched(), calls(monkeypatch, "blend")
    for subject in patched, plain:
        change(subject.model)
    assert_same(patched, plain)
    mixers = sum(hasattr(layer, "mix_factor") for layer in plain.model.modules())
    assert (len(blends) >= mixers) == stays_fused


def test_checkpointing_saves_less_than_diffusers_does():
    def saved(subject):
        subject.model.enable_gradient_checkpointing()
        sizes, weights = [], {weight.data_ptr() for weight in subject.model.parameters()}

        def count(x):
            sizes.append(x.numel() * (x.ndim > 2 and x.data_ptr() not in weights))

        with torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
            subject()
        return sum(sizes)

    plain = svd(size=(16, 16))
    assert saved(plain.patched()) < saved(plain)


def test_reentrant_checkpointing():
    plain = svd()
    patched = plain.patched()
    patched.model.enable_gradient_checkpointing(lambda layer, *args: checkpoint(layer, *args, use_reentrant=True))
    assert_same(patched, plain)


@torch.no_grad()
def test_a_hook_on_any_layer_sees_what_it_would_have():
    plain = svd(batch=2, frames=2, size=(2, 4))
    patched = plain.patched()
    # The first of each class under each parent's class, which is every distinct place.
    places = {
        (type(parent), child): f"{name}.{child}".lstrip(".")
        for name, parent in plain.model.named_modules()
        for child, _ in parent.named_children()
    }
    for name in places.values():
        found = []
        for subject in patched, plain:
            seen = []

            def hook(_, args, out, seen=seen):
                seen.append(copy.deepcopy(out))
                return 0.5 * out if torch.is_tensor(out) else out

            with subject.model.get_submodule(name).register_forward_hook(hook):
                found.append((subject(), seen))
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4, msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("tokens", [1, 2])
def test_blocks_called_by_other_code_take_conditions_that_vary_by_frame(layout, tokens):
    block = svd().model.mid_block
    x = torch.randn(6, 64, 2, 3).contiguous(memory_format=layout)
    images = torch.tensor([[0.0, 1, 0], [0, 0, 1]])
    plain = Subject(block, (x, torch.randn(6, 256), torch.randn(6, tokens, 32), images))
    patched = plain.patched()
    assert_exact(patched, plain)
    assert patched().is_contiguous(memory_format=layout)


def test_a_unet_with_its_own_forward_keeps_it_over_fused_layers():
    class Controlled(UNetSpatioTemporalConditionModel):
        def forward(self, *args):
            return -super().forward(*args).sample

    plain = svd()
    plain.model.__class__ = Controlled
    patched = plain.copy()
    report = colofast.patch(patched.model)
    assert "not diffusers' own" in reasons(report)[""]
    assert {layer.kind for layer in report.swapped} == {"SpatioTemporalResBlock", "TransformerSpatioTemporalModel"}
    assert_same(patched, plain)


def test_the_report_says_what_is_not_fused():
    unet = svd().model
    other_processor(unet)
    assert "not fused for as long as its attention is unusual: it has its own processor" in str(colofast.patch(unet))


def test_the_full_size_unet_is_fused_throughout():
    with torch.device("meta"):
        unet = random_unet(small=False)
    assert sum(parameter.numel() for parameter in unet.parameters()) == 1_524_623_082
    report = colofast.patch(unet)
    assert len(report.swapped) == 1 + 22 + 16 and not report.left and "not fused" not in str(report)


def test_a_context_for_another_batch_is_refused():
    patched = svd().patched()
    sample, timestep, context, ids = patched.args
    with pytest.raises(ValueError, match=r"context of \(B, L, D\), and got \(2, 3, 8, 3, 4\) and \(1, 1, 32\)"):
        patched.model(sample, timestep, context[:1], ids)


@pytest.mark.parametrize("is_patched", [False, True])
def test_the_callback_acts_like_a_hook_on_each_block(is_patched):
    plain = svd(size=(4, 6))
    subject, seen = plain.patched() if is_patched else plain.copy(), {}

    def after_block(name, x):
        seen[name] = x.shape[1]
        return x.sin()

    for name in block_widths(plain.model):
        plain.model.get_submodule(name).register_forward_hook(
            lambda _, args, out: out.sin() if torch.is_tensor(out) else (out[0].sin(), out[1])
        )
    torch.testing.assert_close(run_unet(subject.model, *subject.args, after_block), plain())
    assert list(seen.items()) == list(block_widths(plain.model).items())


class CachedStep(nn.Module):
    def __init__(self, unet, cache):
        super().__init__()
        self.unet, self.cache = unet, cache

    def forward(self, sample, timestep, ids):
        return run_unet(self.unet, sample, timestep, self.cache, ids)


@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_graph_follows_a_refreshed_cache(graph_device, tokens, layout, monkeypatch):
    monkeypatch.setattr("colofast.sampling.graphs.TRACEABLE_PACKAGES", (*TRACEABLE_PACKAGES, __name__))
    plain = svd(size=(4, 4), tokens=tokens).to(graph_device)
    patched, graphs = plain.patched(), GraphCache()
    nn.utils.convert_conv2d_weight_memory_format(patched.model, layout)
    sample, timestep, context, ids = plain.args
    with torch.inference_mode():
        step = CachedStep(patched.model, ClipCache(context))
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(2):
            actual = graphs.bind(step)(sample, timestep, ids)
            assert checks.relative_error(actual, plain.model(sample, timestep, context, ids).sample) < 1e-5
            for parameter in (*patched.model.parameters(), *plain.model.parameters()):
                parameter.data.mul_(0.9)
            sample, timestep, context = (torch.randn_like(x) for x in (sample, timestep, context))
            step.cache.refresh(context)
    assert graphs.captures == 1
    with pytest.raises(ValueError, match=r"holds a context of \(2, \d, 32\), not \(1, \d, 32\)"):
        step.cache.refresh(context[:1])


def test_a_cache_serves_adapters_and_autocast_and_stands_aside_in_training():
    patched = svd().patched()
    lora_on_the_rest(patched.model)
    sample, timestep, context, ids = patched.args
    cached = Subject(patched.model, (sample, timestep, cache := ClipCache(0 * context), ids))
    with torch.no_grad():
        with torch.autocast("cpu"):
            cached()
            size = len(cache._entries)
        cache.refresh(context)
        with torch.autocast("cpu"):
            assert torch.equal(cached(), patched()) and len(cache._entries) == size
    assert_same(cached, patched)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(32, 32), (60, 80)], ids=str)
def test_full_size_in_half_precision(device, size):
    with device, torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        unet = nn.Module.to(random_unet(small=False), device)  # diffusers makes its blend weights on the CPU
        inputs = [torch.randn(shape).half() for shape in [(2, 7, 8, *size), (2,), (2, 1, 1024), (2, 3)]]
        exact = nn.Module.half(unet).float()(*(x.float() for x in inputs)).sample
        theirs = nn.Module.half(unet)(*inputs).sample
        colofast.patch(unet)
        checks.assert_as_accurate(unet(*inputs).sample, theirs, exact)
    checks.check_graph_replay(lambda *args: unet(*args).sample, inputs)
