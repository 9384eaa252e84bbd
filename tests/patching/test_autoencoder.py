import copy
import pickle
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, VQModel
from diffusers.image_processor import VaeImageProcessor
from diffusers.models.attention_processor import AttnProcessor
from diffusers.models.autoencoders.vae import Decoder
from diffusers.models.downsampling import Downsample2D
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load, save
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import colofast
from bench.rivals.autoencoder import random_vae
from colofast.patching.autoencoder import rewrites
from colofast.patching.autoencoder.blocks import run_downsample
from colofast.patching.autoencoder.pending import Pending
from tests import checks


def tiny_vae(**config):
    """Two levels, so that each coder has one change of size and one of width. Every parameter matters."""
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    vae = AutoencoderKL(**blocks, block_out_channels=(8, 16), norm_num_groups=2, **config)
    for parameter in vae.parameters():
        if parameter.ndim == 1:
            nn.init.normal_(parameter, std=0.5)
    return vae


def pair(vae=None):
    plain = vae or tiny_vae()
    patched = copy.deepcopy(plain)
    colofast.patch(patched)
    return patched, plain


def round_trip(vae, images):
    latents = vae.encode(images).latent_dist.mode()
    return latents, vae.decode(latents).sample


def results(vae, images):
    """The latents, the decoded images, and the gradients of the images and of all trained parameters."""
    trained = [p for p in vae.parameters() if p.requires_grad]
    outputs, gradients = checks.outputs_and_gradients(lambda x: round_trip(vae, x), [images])
    weights = torch.linspace(-1, 1, outputs[1].numel()).view(outputs[1].shape).to(images)
    parameters = torch.autograd.grad((round_trip(vae, images)[1] * weights).sum(), trained)
    return *outputs, *gradients, torch.cat([gradient.flatten() for gradient in parameters])


def assert_same(patched, plain, shape=(2, 3, 10, 6)):
    """In float64, where a rewrite that is exact leaves nothing but rounding."""
    images = torch.randn(shape, dtype=torch.float64)
    torch.testing.assert_close(*(results(nn.Module.double(vae), images) for vae in (patched, plain)))


class CountOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


@given(st.integers(1, 2), st.integers(1, 5), st.integers(1, 5), st.integers(1, 6), st.integers(1, 6))
def test_convolution_rewrites_are_exact(count, inputs, outputs, height, width):
    x = torch.randn(count, height, width, inputs, dtype=torch.float64).movedim(-1, 1)
    weight = torch.randn(outputs, inputs, 3, 3, dtype=torch.float64)
    enlarged = F.interpolate(x, scale_factor=2.0)
    torch.testing.assert_close(rewrites.transposed_conv(x, weight), F.conv2d(enlarged, weight, padding=1))
    total = F.conv2d(x.contiguous(), weight, padding=1)
    torch.testing.assert_close(rewrites.narrow_conv(x, weight), total)
    expected = total + F.conv2d(x, weight[..., :1, :1])
    torch.testing.assert_close(rewrites.add_pointwise_conv_(total, x, weight[..., :1, :1]), expected)


@pytest.mark.parametrize("shape", [(2, 3, 10, 6), (1, 3, 7, 13), (1, 3, 2, 2)], ids=str)
def test_outputs_and_gradients_match(shape):
    assert_same(*pair(), shape)


@pytest.mark.parametrize(
    "config",
    [{"act_fn": "gelu"}, {"mid_block_add_attention": False}, {"out_channels": 6}, {"layers_per_block": 2}],
    ids=str,
)
def test_other_configurations(config):
    assert_same(*pair(tiny_vae(**config)))


def test_kernels_obey_the_tolerance_rule(device, dtype):
    patched, plain = (nn.Module.to(vae, device, dtype) for vae in pair())
    images = torch.randn(1, 3, 6, 10).to(device, dtype)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with colofast.backend("triton"), checks.poisoned():
            ours = results(patched, images)
        same_dtype = results(plain, images)
    exact = results(nn.Module.double(plain), images.double())
    for factor, *found in zip((2, 2, 3, 3), ours, same_dtype, exact, strict=True):
        checks.assert_as_accurate(*found, factor)


def test_no_separate_pass_is_left(device):
    vae = pair()[0].to(device)
    with colofast.backend("triton"), torch.no_grad(), CountOps() as seen:
        decoded = vae.decode(torch.randn(1, 4, 2, 3, device=device)).sample
    assert seen.counts["group_norm_silu"] == sum(isinstance(layer, nn.GroupNorm) for layer in vae.decoder.modules())
    assert seen.counts["residual_add"] == seen.counts["addmm_"] == seen.counts["col2im"] == 1
    assert not {"native_group_norm", "silu", "upsample_nearest2d", "_local_scalar_dense"} & set(seen.counts)
    assert decoded.is_contiguous()


@pytest.mark.parametrize("taken", [True, False])
def test_upsampling_takes_the_measured_route(monkeypatch, taken):
    monkeypatch.setattr(rewrites, "route", lambda name, key, *_: {"channels=16": taken}[key])
    monkeypatch.setattr(F, "conv_transpose2d", Mock(wraps=F.conv_transpose2d))
    assert_same(*pair())
    assert F.conv_transpose2d.called == taken


@torch.no_grad()
def test_activations_are_freed_as_soon_as_they_are_used(monkeypatch):
    norm, seen, counts = colofast.ops.group_norm_silu, [], []

    def counting(x, *arguments, **options):
        seen.append(StorageWeakRef(x.untyped_storage()))
        counts.append(sum(not storage.expired() for storage in seen))
        return norm(x, *arguments, **options)

    monkeypatch.setattr(colofast.ops, "group_norm_silu", counting)
    round_trip(nn.Module.double(pair()[0]), torch.randn(1, 3, 4, 4, dtype=torch.float64))
    assert max(counts) == 2  # a norm's input, and its residual block's


def test_report_and_unpatch():
    vae = tiny_vae()
    assert [layer.name for layer in colofast.patch(vae).swapped] == ["encoder", "decoder"]
    assert len(colofast.patch(vae).already_patched) == 2
    assert colofast.unpatch(vae) == ["encoder", "decoder"]
    assert type(vae.decoder) is Decoder


def test_unfamiliar_decoders_are_left():
    class Edited(Decoder):
        def forward(self, sample):
            return -super().forward(sample)

    report = colofast.patch(nn.ModuleList([Edited(), VQModel(norm_type="spatial")]))
    left = {layer.name: layer.detail for layer in report.left}
    assert "its own forward" in left["0"] and "SpatialNorm" in left["1.decoder"]
    assert [layer.name for layer in report.swapped] == ["1.encoder"]


def test_state_survives_use_copies_and_new_weights():
    patched, plain = pair()
    round_trip(patched, torch.randn(1, 3, 4, 4))
    assert save(patched.state_dict()) == save(plain.state_dict())  # refuses a tensor whose layout changed
    plain = tiny_vae()
    patched.load_state_dict(load(save(plain.state_dict())))
    for vae in patched, plain:
        vae.decoder.up_blocks[0].upsamplers[0].conv.weight.data.add_(0.1)
    assert_same(pickle.loads(pickle.dumps(patched)), plain)


def test_a_hook_on_any_layer_sees_what_it_would_have():
    patched, plain = pair()
    images = torch.randn(1, 3, 4, 6)
    for name, _ in plain.named_modules():
        found = []
        for vae in patched, plain:
            seen = []
            hook = vae.get_submodule(name).register_forward_hook(
                lambda _, args, y, seen=seen: seen.append((args[0].clone(), y.clone())) or 0.5 * y
            )
            with torch.no_grad():
                found.append((round_trip(vae, images), seen))
            hook.remove()
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4, msg=lambda text, name=name: f"{name}: {text}")


def use_circular_padding(vae):
    for layer in vae.modules():
        if isinstance(layer, nn.Conv2d):
            layer.padding_mode = "circular"


def add_lora(vae):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    targets = ["conv", "conv2", "conv_shortcut", "conv_out", "to_q", "to_out.0"]
    vae.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))


def rescale_outputs(vae):
    vae.decoder.mid_block.resnets[0].output_scale_factor = 2
    vae.decoder.mid_block.attentions[0].rescale_output_factor = 3


def use_tiles(vae):
    vae.enable_tiling()
    vae.tile_sample_min_size, vae.tile_latent_min_size = 8, 4


@pytest.mark.parametrize(
    "change",
    [
        use_circular_padding,
        add_lora,
        rescale_outputs,
        use_tiles,
        AutoencoderKL.enable_slicing,
        AutoencoderKL.enable_gradient_checkpointing,
        AutoencoderKL.fuse_qkv_projections,
        lambda vae: vae.set_attn_processor(AttnProcessor()),
    ],
    ids=lambda change: change.__name__,
)
def test_changes_made_after_patching_apply(change):
    patched, plain = pair()
    for vae in patched, plain:
        change(vae)
        for name, parameter in vae.named_parameters():
            if change is AutoencoderKL.fuse_qkv_projections and name.split(".")[-2] in ("to_q", "to_k", "to_v"):
                parameter.requires_grad_(False)  # no longer used
    assert_same(patched, plain)


def test_checkpointing_saves_fewer_activations():
    vae, saved = pair()[0], []
    for enable in vae.disable_gradient_checkpointing, vae.enable_gradient_checkpointing:
        enable()
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.numel()), lambda x: x):
            vae.decode(torch.randn(1, 4, 8, 8))
        saved.append(sum(sizes))
    assert saved[1] < saved[0] / 2


def test_autocast(device):
    patched, plain = (vae.to(device) for vae in pair())
    images = torch.randn(1, 3, 8, 8, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        ours, theirs = round_trip(patched, images)[1], round_trip(plain, images)[1]
    checks.assert_as_accurate(ours, theirs, round_trip(plain, images)[1])
    ours.float().square().sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.stride() == p.stride() for p in patched.parameters())


def test_empty_batch():
    assert round_trip(pair()[0], torch.randn(0, 3, 4, 6))[1].shape == (0, 3, 4, 6)


def test_compiles_whole():
    patched, plain = pair()
    latents = torch.randn(1, 4, 3, 2)
    with torch.no_grad():
        decoded = torch.compile(patched.decoder, fullgraph=True, backend="aot_eager")(latents)
    torch.testing.assert_close(decoded, plain.decoder(latents))


@pytest.mark.parametrize("size", [(88, 72), pytest.param((328, 248), marks=pytest.mark.slow)], ids=str)
def test_real_weights_on_a_real_frame(shared, size):
    try:
        vae = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    except OSError:
        pytest.skip("stabilityai/sd-vae-ft-mse cannot be downloaded")
    pixels = np.array(Image.open(shared / "data/polypgen/no_polyp/seq07a/1.jpg").resize(size))
    images = torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous() / 127.5 - 1
    with torch.no_grad():
        expected = round_trip(vae, images)
        colofast.patch(vae)
        actual = round_trip(vae, images)
    assert max(map(checks.relative_error, actual, expected)) < 2e-5
    theirs = np.array(VaeImageProcessor().postprocess(expected[1])[0])
    assert np.abs(colofast.ops.to_uint8_frames(actual[1])[0].int().numpy() - theirs).max() <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1000, 9000])
def test_wide_attention(device, tokens):
    q, k, v = torch.randn(3, 2, 1, tokens, 512, device=device, dtype=torch.float16)
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double())
    checks.assert_as_accurate(rewrites.wide_attention(q, k, v), F.scaled_dot_product_attention(q, k, v), exact)
    q[..., 0], k[..., 0] = 2000, 1000  # adds 88,000 to every score, which fp16 cannot hold
    assert rewrites.wide_attention(q, k, v).isfinite().all()


@pytest.mark.gpu
def test_full_size_in_half_precision(device):
    patched, plain = (vae.to(device) for vae in pair(random_vae(small=False)))
    images = torch.randn(2, 3, 248, 328, device=device).half()
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = round_trip(plain, images.float())
        ours, theirs = (round_trip(nn.Module.half(vae), images) for vae in (patched, plain))
    for found in zip(ours, theirs, exact, strict=True):
        checks.assert_as_accurate(*found)
    checks.check_graph_replay(lambda z: colofast.ops.to_uint8_frames(patched.decode(z).sample), [ours[0].clone()])


@pytest.mark.gpu
def test_26_frames_at_once_pass_int32(device):
    vae = nn.Module.to(pair(random_vae(small=False))[0], device, torch.float16)
    latents = torch.randn(26, 4, 64, 80, device=device, dtype=torch.float16)
    with torch.no_grad():
        assert checks.relative_error(vae.decode(latents).sample[-1:], vae.decode(latents[-1:]).sample) < 1e-2


@given(st.integers(2, 9), st.integers(2, 9), st.sampled_from([0, 1]))
def test_downsampling_gives_diffusers_values_at_any_size(height, width, padding):
    layer, x = Downsample2D(24, use_conv=True, padding=padding), torch.randn(1, 24, height, width)
    found = run_downsample(layer, Pending(x.contiguous(memory_format=torch.channels_last))).total()
    torch.testing.assert_close(found, layer(x), atol=2e-5, rtol=0)
