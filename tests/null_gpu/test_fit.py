"""Pipelines fit the card that they find: its memory, its precision and what this build of torch supports."""

import math
import warnings

import numpy as np
import pytest
import torch

import colofast
from tests.null_gpu import marked, run

SD_LEVELS = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}
COMPILES = pytest.mark.slow  # from sm_80 on, Triton compiles each kernel


def on_gpu(make, dtype=torch.float16):
    """Without the time that initial values take."""
    with torch.device("meta"):
        model = make()
    return torch.nn.Module.to(model, dtype).to_empty(device="cuda").eval().requires_grad_(False)


def sd_vae():
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    return on_gpu(lambda: AutoencoderKL(**blocks, **SD_LEVELS))


def svd_codec():
    from diffusers import AutoencoderKLTemporalDecoder

    from colofast.models.depthpilot.temporal_codec import TemporalCodec

    blocks = ("DownEncoderBlock2D",) * 4
    return TemporalCodec(on_gpu(lambda: AutoencoderKLTemporalDecoder(down_block_types=blocks, **SD_LEVELS)), "svd")


def code_both_ways(frames, height, width):
    vae = sd_vae()
    images = torch.empty(frames, 3, height, width, device="cuda", dtype=torch.float16)
    latents = images.new_empty(frames, 4, height // 8, width // 8)
    for who in "plain", "patched":
        if who == "patched":
            colofast.patch(vae)
        for work, given in (vae.encode, images), (vae.decode, latents):
            work(given)  # libraries take their workspaces
            with marked(f"{who} {'encode' if given is images else 'decode'}"):
                work(given)


@pytest.mark.parametrize(
    ("sm", "size"),
    [
        (75, (8, 512, 640)),
        pytest.param(75, (1, 256, 256), marks=pytest.mark.slow),
        pytest.param(86, (8, 512, 640), marks=COMPILES),
        pytest.param(120, (1, 1024, 1024), marks=COMPILES),
    ],
    ids=str,
)
def test_the_patched_vae_needs_no_more_memory_than_the_plain_one(sm, size):
    blocks = run(code_both_ways, *size, sm=sm).blocks
    for work in "encode", "decode":
        plain, patched = blocks[f"plain {work}"], blocks[f"patched {work}"]
        assert patched.peak_gib - patched.held_gib <= plain.peak_gib - plain.held_gib
        assert patched.kernels <= plain.kernels


def colodiff_pipeline(preset):
    from colofast.models import ColoDiff, ColoDiffConfig, FrameCodec
    from colofast.pipelines import ColoDiffPipeline

    config = ColoDiffConfig.preset(preset, latent_size=(64, 80), attributes={"label": ("normal", "polyp")})
    return ColoDiffPipeline(on_gpu(lambda: ColoDiff(config)), FrameCodec(sd_vae(), "sd"))


def call_and_stream(preset, relabels):
    pipe, options = colodiff_pipeline(preset), {"label": "polyp", "num_inference_steps": 2, "guidance_scale": 2}
    for name in "first call", "second call":
        with marked(name):
            pipe(**options)
    with pipe.stream(**options) as stream:
        for name in "stream's start", "stream":
            with marked(name):
                for _ in range(28):
                    next(stream)
        if relabels:  # which denoises two windows at once
            stream.update(label="normal")
            while not stream.revision:
                next(stream)
    return pipe(**options).frames.shape


@pytest.mark.parametrize(
    ("preset", "sm", "gib"),
    [
        ("tiny", 75, 4),
        pytest.param("paper", 75, 4, marks=pytest.mark.slow),
        pytest.param("paper", 86, 4, marks=COMPILES),
        pytest.param("paper", 75, 6, marks=pytest.mark.slow),
        pytest.param("paper", 86, 6, marks=COMPILES),
        pytest.param("paper", 86, 8, marks=COMPILES),
    ],
)
def test_640x512_runs_on_a_small_card_and_is_captured_once(preset, sm, gib):
    outcome = run(
        call_and_stream, preset, gib >= 6, sm=sm, gib=gib - 0.5
    )  # a real card gives about that much to its context
    blocks = outcome.blocks
    assert outcome.result == [1, 16, 512, 640, 3]
    assert blocks["first call"].capture_priorities == [0, -1]  # the model's graph, and the decoder's
    assert blocks["second call"].captures == blocks["stream"].captures == 0


def chunks_as_memory_comes_and_goes():
    from colofast.models import FrameCodec, VQTokenizer, VQTokenizerConfig

    def take(gib):
        return torch.empty(gib << 30, dtype=torch.uint8, device="cuda")

    codec, svd = FrameCodec(sd_vae(), "sd"), svd_codec()
    tokenizer = on_gpu(lambda: VQTokenizer(VQTokenizerConfig.preset("tiny")))
    latents, found = torch.empty(16, 4, 64, 80, device="cuda"), {}
    for gib in 0, 14, 20, 1:
        held = take(gib)
        with warnings.catch_warnings(record=True, action="always") as said:
            found[gib] = codec.chunk_frames(512, 640), len(svd.split(latents)[0]), len(said)
        del held
    torch.cuda.set_per_process_memory_fraction(0.2)
    return found, tokenizer.images_at_once(512, 640)


def test_a_chunk_stands_while_it_fits_and_svds_shrinks_only_with_a_warning():
    found, under_a_limit = run(chunks_as_memory_comes_and_goes, sm=75, gib=24).result
    # By the GiB that something else holds: frames of the SD VAE, frames of SVD's, and warnings.
    assert found == {"0": [8, 16, 0], "14": [8, 8, 1], "20": [1, 2, 1], "1": [1, 2, 1]}
    assert under_a_limit == 2


def depthpilot_calls():
    from colofast.models import DepthPilot, DepthPilotConfig
    from colofast.models.depthpilot.image_encoder import ColourEncoder
    from colofast.pipelines import DepthPilotPipeline

    fields = {"embedding_width": 24, "frames": 16, "latent_size": (64, 80), "pda": False, "reference_latent": True}
    config = DepthPilotConfig.preset("tiny", **fields)
    pipe = DepthPilotPipeline(DepthPilot(config).eval(), svd_codec(), ColourEncoder()).to("cuda")
    encode, dtypes = pipe.codec.vae.encode, []
    object.__setattr__(pipe.codec.vae, "encode", lambda images: dtypes.append(str(images.dtype)) or encode(images))
    for name, force_upcast in ("first", True), ("second", True), ("third", False):
        pipe.codec.vae.register_to_config(force_upcast=force_upcast)
        with marked(name):
            pipe(image=np.zeros((512, 640, 3), np.uint8), num_inference_steps=1, guidance_scale=1)
    return dtypes, pipe.codec.is_half


@pytest.mark.slow
@pytest.mark.parametrize(("sm", "gib"), [(75, 6), (86, 8)])
def test_depthpilot_upcasts_its_reference_as_diffusers_does_and_decodes_on_a_small_card(sm, gib):
    outcome = run(depthpilot_calls, sm=sm, gib=gib - 0.5)
    assert outcome.result == [["torch.float32", "torch.float32", "torch.float16"], True]
    assert outcome.blocks["second"].captures == 0 and "the GPU has room to decode" in outcome.output


def endogen_calls():
    from colofast.pipelines import EndoGenPipeline
    from tests.models.endogens import random_endogen, random_tokenizer

    pipe = EndoGenPipeline(random_endogen(), random_tokenizer()).to("cuda")
    with marked("first"):
        pipe("polyp", guidance_scale=2)
    with marked("others"):
        for settings in {"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.9}, {"top_k": 0, "temperature": math.inf}:
            pipe("polyp", guidance_scale=3, **settings)
    return str(pipe.dtype)


@pytest.mark.parametrize(("sm", "dtype"), [(75, "torch.float16"), pytest.param(86, "torch.bfloat16", marks=COMPILES)])
def test_endogen_takes_the_cards_own_half_and_one_graph_for_any_settings(sm, dtype):
    outcome = run(endogen_calls, sm=sm)
    assert outcome.result == dtype
    assert (outcome.blocks["first"].captures, outcome.blocks["others"].captures) == (1, 0)


def default_devices():
    from colofast.training.processes import join_processes

    return colofast.load("demo").device.type, join_processes(None)[1].type


@pytest.mark.slow
@pytest.mark.parametrize(("sm", "device"), [(35, "cpu"), (75, "cuda")])
def test_a_card_that_torch_does_not_support_is_passed_over(sm, device):
    outcome = run(default_devices, sm=sm)
    assert outcome.result == [device, device]
    assert outcome.output.count("UserWarning: using the CPU") == (device == "cpu")
