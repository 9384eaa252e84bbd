"""Every pipeline, patch family and training step at its real size, on old, small and new cards.

The whole matrix is slow, mostly because Triton compiles: `pytest -m slow tests/null_gpu/test_real_sizes.py`.
"""

from functools import partial
from typing import NamedTuple

import pytest
import torch

import colofast
from bench.host import settle_memory
from bench.timing import release_memory
from colofast.devices import half_dtype
from tests.null_gpu import marked, pinv_on_the_cpu, run

CARDS = {75: 15, 86: 24, 90: 80, 120: 32}  # the GiB of a T4, an RTX 3090, an H100 and an RTX 5090
CUDA = torch.device("cuda")


def dtype_for(mode):
    return half_dtype(CUDA) if mode == "train" else torch.float16


def colodiff(streams=False):
    from bench.cases.colodiff import build_sampling, build_streaming, configure

    parts = "gpu", configure("paper", 16, 640, 512), torch.float16
    return build_streaming(*parts, CUDA) if streams else build_sampling(*parts, False, CUDA)


def depthpilot():
    from bench.cases.depthpilot import SETTINGS, build_sampling

    return build_sampling(SETTINGS["gpu"], torch.float16, CUDA)


def endogen():
    from bench.cases.endogen_decoding import random_gpt
    from colofast.models import VQTokenizer, VQTokenizerConfig
    from colofast.pipelines import EndoGenPipeline

    with CUDA:
        tokenizer = VQTokenizer(VQTokenizerConfig.preset("VQ-16")).eval()
    pipe = EndoGenPipeline(random_gpt("B", 32, 16384, torch.float32, CUDA), tokenizer)
    pipe.to(CUDA, pipe.gpu_dtype(CUDA))
    return {"colofast": lambda: partial(pipe, "3", progress=False)}


def latte(case, mode):
    from bench.cases.patched_models import SETTINGS, build

    [setting] = [each for each in SETTINGS["gpu"] if (each.case, each.mode) == (case, mode)]
    return build(setting, dtype_for(mode), CUDA)


def svd(part):
    from bench.cases.svd import SETTINGS, build_decoding, build_denoising

    if part == "decode":
        return build_decoding(SETTINGS["gpu"], torch.float16, CUDA)
    return build_denoising(SETTINGS["gpu"], part == "train", dtype_for(part), CUDA)


def vae():
    from bench.cases.vae import SIZES, build

    return build(SIZES["gpu"][0], False, False, torch.float16, CUDA)


def kan():
    from bench.cases.patched_models import model_call
    from tests.patching.subjects import ResearchKAN

    with CUDA:
        model = torch.nn.Sequential(ResearchKAN(320, 320), ResearchKAN(320, 320)).half()
        call = partial(model_call, model, [torch.randn(16384, 320).half()])
    return {"colofast": partial(call, colofast.patch), "eager": partial(call, lambda model: None)}


def training(case):
    from bench.host_cases import build_training

    return build_training(case, CUDA)


class Budget(NamedTuple):
    """For one clip or window of a pipeline."""

    gib: float  # with the weights
    replays: int  # at least
    synchronizations: int  # at most


# A diffusion step is a replay, and never waits. EndoGen replays runs of tokens, and waits for each to report progress.
PIPELINES = {
    "colodiff_640x512": (colodiff, Budget(gib=8, replays=10, synchronizations=9)),
    "colodiff_stream": (partial(colodiff, streams=True), Budget(gib=8, replays=10, synchronizations=9)),
    "depthpilot": (depthpilot, Budget(gib=10, replays=25, synchronizations=24)),
    "endogen": (endogen, Budget(gib=2, replays=32, synchronizations=256)),
}
BESIDE_PLAIN = {
    "latte_forward": partial(latte, "patched_latte", "forward"),
    "latte_backward": partial(latte, "patched_latte", "train"),
    "diffusers_latte_forward": partial(latte, "patched_diffusers_latte", "forward"),
    "diffusers_latte_backward": partial(latte, "patched_diffusers_latte", "train"),
    "svd_forward": partial(svd, "forward"),
    "svd_backward": partial(svd, "train"),
    "svd_decode": partial(svd, "decode"),
    "vae_decode": vae,
    "kan_backward": kan,
    **{case: partial(training, case) for case in ("train_colodiff", "train_depthpilot", "train_endogen")},
}
# Known to miss their bar on memory. On sm_75 the ops' references serve.
OVER_THE_BAR = {case: [75] for case in ("depthpilot", "latte_backward", "kan_backward")}


def call_each(*cases):
    for case in cases:
        with pinv_on_the_cpu():
            providers = PIPELINES[case][0]() if case in PIPELINES else BESIDE_PLAIN[case]()
        for provider in ["colofast"] if case in PIPELINES else ["colofast", "eager"]:
            with pinv_on_the_cpu():
                call = providers[provider]()
            settle_memory()
            with marked(f"{case} {provider} first"):
                for _ in range(2 if case.startswith("train") else 1):  # a trainer captures its second step
                    call()
            with marked(f"{case} {provider} next"):
                call()
            del call
            release_memory()
        del providers
        release_memory()


def check_counts(case, sm, blocks):
    first, later = blocks[f"{case} colofast first"], blocks[f"{case} colofast next"]
    assert first.violations == later.violations == []
    assert (first.triton_kernels > 0) == (sm >= 80)
    assert later.captures == later.loads == 0
    if case in PIPELINES:
        budget = PIPELINES[case][1]
        assert first.captures > 0 and later.replays >= budget.replays
        assert later.synchronizations <= budget.synchronizations
    elif case.startswith("train"):
        assert (first.captures, later.replays, later.synchronizations) == (1, 1, 0)
    else:
        assert later.synchronizations <= blocks[f"{case} eager next"].synchronizations


def used_and_allowed_gib(case, blocks):
    """By the first call, in which a graph takes its memory. Plain PyTorch sets the bar where it does the same work."""
    ours = blocks[f"{case} colofast first"]
    if case in PIPELINES:
        return ours.peak_gib, PIPELINES[case][1].gib
    plain = blocks[f"{case} eager first"]
    return ours.peak_gib - ours.held_gib, plain.peak_gib - plain.held_gib


@pytest.mark.slow
@pytest.mark.parametrize("sm", CARDS, ids="sm_{}".format)
@pytest.mark.parametrize("case", [*PIPELINES, *BESIDE_PLAIN])
def test_memory_captures_and_synchronizations(case, sm):
    blocks = run(call_each, case, sm=sm, gib=CARDS[sm] if case in PIPELINES else 80).blocks
    check_counts(case, sm, blocks)
    used, allowed = used_and_allowed_gib(case, blocks)
    if used > allowed and sm in OVER_THE_BAR.get(case, ()):
        pytest.xfail(f"it takes {used:.3f} GiB, and the bar is {allowed:.3f}")
    assert used <= allowed


def test_a_sample_on_a_card_that_compiles_nothing():
    cases = "colodiff_640x512", "endogen", "latte_forward", "svd_forward", "train_endogen"
    blocks = run(call_each, *cases, sm=75).blocks
    for case in cases:
        check_counts(case, 75, blocks)
        used, allowed = used_and_allowed_gib(case, blocks)
        assert used <= allowed, case
