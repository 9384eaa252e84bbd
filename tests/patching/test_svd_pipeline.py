"""Stable Video Diffusion's temporal autoencoder, and its whole pipeline."""

import copy

import pytest
import torch
from diffusers import StableVideoDiffusionPipeline
from PIL import Image
from torch import nn
from transformers import CLIPImageProcessorPil, CLIPVisionConfig, CLIPVisionModelWithProjection

import colofast
from bench.rivals.svd import random_temporal_vae, random_unet, scheduler
from colofast.patching.swap import Patched
from tests import checks
from tests.patching.subjects import Subject, assert_same
from tests.patching.test_kernels import assert_within_rule
from tests.patching.test_svd import add_lora, assert_exact


def decoder(batch=2, frames=3, layers=2):
    levels = {"block_out_channels": (32, 64), "down_block_types": ("DownEncoderBlock2D",) * 2}
    model = random_temporal_vae(small=True, **levels, layers_per_block=layers).decoder.requires_grad_()
    return Subject(model, (torch.randn(batch * frames, 4, 3, 2), torch.zeros(batch, frames), frames))


@pytest.mark.parametrize(("batch", "frames", "layers"), [(2, 3, 2), (1, 1, 1), (1, 2, 3)])
def test_the_decoder_matches(batch, frames, layers):
    plain = decoder(batch, frames, layers)
    assert_exact(plain.patched(), plain)


def test_the_decoders_kernels_obey_the_tolerance_rule(device):
    plain = decoder(batch=1, frames=2).to(device, torch.float16)
    for module in plain.model.modules():
        if isinstance(module, nn.GroupNorm):
            module.num_groups = 1  # the interpreter runs a program for each group
    with colofast.backend("triton"):
        assert_within_rule(plain.patched(), plain)


def checkpointing(model):
    model.gradient_checkpointing = True
    model._gradient_checkpointing_func = lambda *args: torch.utils.checkpoint.checkpoint(*args, use_reentrant=False)


def lora(model):
    add_lora(model, ["conv", "conv2", "to_v", "time_conv_out"])


def hooks(model):
    for layer in model.mid_block, model.up_blocks[0].resnets[1], model.up_blocks[1].resnets[0].time_mixer:
        layer.register_forward_hook(lambda _, args, out: out.sin())


@pytest.mark.parametrize("change", [checkpointing, lora, hooks])
def test_changes_to_the_decoder_apply(change):
    plain = decoder()
    patched = plain.patched()
    for subject in patched, plain:
        change(subject.model)
    assert_same(patched, plain)


def test_the_pipeline_gives_the_same_frames_and_saves_as_diffusers_own(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "projection_dim": 32, "num_attention_heads": 2}
    encoder = CLIPVisionModelWithProjection(CLIPVisionConfig(**sizes, num_hidden_layers=1, patch_size=112)).eval()
    parts = random_temporal_vae(small=True), encoder, random_unet(small=True), scheduler(), CLIPImageProcessorPil()
    plain = StableVideoDiffusionPipeline(*parts)
    plain.set_progress_bar_config(disable=True)
    patched = copy.deepcopy(plain)
    assert {"unet", "vae.encoder", "vae.decoder"} <= {layer.name for layer in colofast.patch(patched).swapped}

    def frames(pipe):
        images = [Image.linear_gradient("L").rotate(angle).convert("RGB") for angle in (0, 30)]
        options = {"num_frames": 3, "num_inference_steps": 3, "decode_chunk_size": 2, "output_type": "pt"}
        return pipe(images, height=24, width=32, generator=torch.Generator().manual_seed(0), **options).frames

    assert checks.relative_error(frames(patched), frames(plain)) < 1e-5
    patched.save_pretrained(tmp_path)
    loaded = StableVideoDiffusionPipeline.from_pretrained(tmp_path)
    assert not isinstance(loaded.unet, Patched)
    torch.testing.assert_close(loaded.unet.state_dict(), plain.unet.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
def test_the_full_size_decoder_in_half_precision(device):
    with device, torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        vae, latents = nn.Module.to(random_temporal_vae(small=False), device), torch.randn(7, 4, 60, 80).half()
        exact = nn.Module.half(vae).float().decode(latents.float(), 7).sample
        theirs = nn.Module.half(vae).decode(latents, 7).sample
        colofast.patch(vae)
        checks.assert_as_accurate(vae.decode(latents, 7).sample, theirs, exact)
    checks.check_graph_replay(lambda z: vae.decode(z, 7).sample, [latents])
