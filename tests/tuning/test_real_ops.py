"""The tuner on the real ops: routes between C++ and PyTorch, and tile sizes under the interpreter."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import colofast
from colofast.cli import main
from colofast.kernels import tables
from colofast.ops import native
from colofast.ops.dispatch import OPS, observing
from colofast.tuning import common_cases
from colofast.tuning.candidates import candidates
from colofast.tuning.common_cases import decoding_case, op_case
from colofast.tuning.model_cases import DECODING_OPS, model_cases
from colofast.tuning.trial import Trial, expected_of
from colofast.tuning.tuner import Tuner
from tests.decoding import random_gpt
from tests.depthpilot.subjects import pixel_pipeline

CPU = torch.device("cpu")
FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {
    "timestream_attention": (1, 4, 2, 2, 32),
    "value_embed_attention": (1, 8, 1, 32),
    **dict.fromkeys(["modulated_norm", "add_layer_norm", "blend", "geglu_mlp"], (2, 3, 32)),
    **dict.fromkeys(["gelu_mlp", "rms_norm", "to_fp8", "sample_tokens"], (2, 32)),
    **dict.fromkeys(["linear", "swiglu_mlp", "linear_cross_entropy", "kan_linear"], (4, 16, 16)),
    **dict.fromkeys(["group_norm_silu", "residual_add", "fused_conv", "upsample_conv", "pda"], (1, 64, 2, 3)),
    "to_uint8_frames": (1, 3, 4, 4),
    "rope": (1, 4, 3, 2, 16),
    "sat_mask": (2, 32, 16),
}
NO_GRADIENT = ("to_fp8", "sample_tokens", "to_uint8_frames")
QUICK = ("timestream_attention", "value_embed_attention", "modulated_norm", "rms_norm", "geglu_mlp", "decode")
NEED_SM_90 = ("dependent_launch",)


@pytest.fixture
def cpp_calls(clock, monkeypatch):
    """Lists the calls into C++. Each takes `clock.cpp` seconds, beside the second that anything takes."""
    calls, real = [], native.call
    clock.tick, clock.cpp = 1.0, 0.0

    def call(kernel, values):
        calls.append(kernel)
        clock.now += clock.cpp
        real(kernel, values)

    monkeypatch.setattr(native, "call", call)
    return calls


@pytest.mark.parametrize(("mode", "cpp_seconds"), [("forward", 1.0), ("train", -0.25)])
def test_a_route_follows_the_measurement_in_later_calls(mode, cpp_seconds, cpp_calls, clock, restart):
    """At this size the kernel serves a forward pass by default, and PyTorch serves training."""

    def uses_cpp(shape):
        cpp_calls.clear()
        op_case("modulated_norm", shape, mode, torch.float32, CPU).build(torch.clone)()
        return bool(cpp_calls)

    by_default, clock.cpp = uses_cpp((2, 7, 32)), cpp_seconds
    assert by_default == (mode == "forward")
    Tuner(CPU, math.inf).run([op_case("modulated_norm", (2, 7, 32), mode, torch.float32, CPU)])
    assert uses_cpp((2, 7, 32)) != by_default
    restart()
    assert uses_cpp((2, 8, 32)) != by_default  # in the same bucket
    assert uses_cpp((2, 9, 32)) == by_default


def test_a_tile_size_reaches_its_kernel_and_is_kept(clock, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("needs the interpreter")
    from colofast.kernels import modulated_norm

    def launch(*arguments, real=modulated_norm.launch, **keywords):
        clock.now += 1 if keywords["num_warps"] == 4 else 2
        real(*arguments, **keywords)

    clock.tick = 0.01
    monkeypatch.setattr(modulated_norm, "launch", launch)
    with colofast.backend("triton"):
        Tuner(CPU, math.inf).run([op_case("modulated_norm", (1, 2, 32), "forward", torch.float32, CPU)])
    assert tables.read_cache(tables.cache_path(CPU)) == {"modulated_norm_fwd": {"block=32": {"num_warps": 4}}}


def small_case(variant, dtype, device):
    if variant == "decode":
        sizes = {"depth": 1, "width": 32, "heads": 1, "vocab_size": 32, "grid_size": 3, "frames": 1}
        return decoding_case(lambda: random_gpt(device, **sizes).to(dtype), 1, dtype)
    return op_case(variant, SMALL[variant.split()[0]], "forward" if variant in NO_GRADIENT else "train", dtype, device)


@pytest.mark.parametrize(
    "variant",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in [*common_cases.OPS, "decode"]],
)
def test_each_kernel_has_candidates_and_is_right_with_the_last(variant, device, request):
    if variant == "to_fp8":
        request.getfixturevalue("fp8_device")
    case = small_case(variant, torch.float16, device)
    trial, expected = Trial(case, device), expected_of(case, {})
    assert torch.float16 not in {x.dtype for x in expected}
    with colofast.backend("triton"):
        assert trial.is_right({}, expected)
        lookups = [lookup for lookup in trial.survey({})[0] if lookup.name not in NEED_SM_90]
        assert trial.is_right({(lookup.name, lookup.key): candidates(lookup)[-1] for lookup in lookups}, expected)


def test_the_common_shapes_have_every_op():
    assert OPS.keys() - {variant.split()[0] for variant in common_cases.OPS} == {*DECODING_OPS, "sat_rates"}


def test_a_model_s_cases_repeat_its_calls(clock):
    pipe, seen = colofast.load("demo", "cpu"), []
    watching = observing(lambda name, _, arguments: seen.append((name, "x".join(map(str, arguments[0].shape)))))
    with watching, pytest.warns(UserWarning, match="was trained on"):
        pipe(height=16, width=24, num_frames=2, progress=False)
    cases = model_cases(pipe, 16, 24, 2, math.inf)
    assert sorted((case.op, case.shape) for case in cases for _ in range(case.repeats)) == sorted(seen)
    for case in cases:
        assert Trial(case, CPU).is_right({}, expected_of(case, {})), case


@pytest.mark.parametrize(("model", "op"), [("endogen", "sample_tokens"), ("depthpilot", "pda")])
def test_the_other_models_run_with_no_input_from_the_user(model, op):
    if model == "endogen":
        pipe = colofast.load(FIXTURES / "endogen_v2", "cpu", tokenizer=FIXTURES / "tokenizer_v2")
    else:
        pipe = pixel_pipeline()
    cases = model_cases(pipe, None, None, None, math.inf)
    assert op in {case.op for case in cases}
    for case in cases:
        assert Trial(case, CPU).is_right({}, expected_of(case, {})), case


def test_recording_stops_when_its_time_is_up(clock):
    clock.tick = 1.0
    assert sum(case.repeats for case in model_cases(colofast.load("demo", "cpu"), 16, 16, 2, 3.5)) == 3


def test_the_command_prints_a_table_without_paths(cpp_calls, clock, capsys, tmp_path):
    clock.cpp = 1.0
    folder = Path(colofast.__file__).parent / "demo"
    arguments = ["--model", str(folder), "--size", "24x16", "--frames", "2", "--device", "cpu", "--budget", "1e6"]
    assert main(["tune", *arguments, "--op", "timestream_attention"]) == 0
    heading, _, header, _, row = capsys.readouterr().out.splitlines()
    assert heading.startswith("Tuned for ColoDiff at 24x16, 2 frames on ") and f"torch {torch.__version__}" in heading
    assert str(folder) not in heading and str(tmp_path) not in heading
    assert header.count("|") == row.count("|") and row.startswith("| timestream_attention |") and "now off" in row


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--budget 0", "positive number"),
        ("--budget nan", "positive number"),
        ("--size 64x64", "name one with --model"),
        ("--op nothing --device cpu", "choose from fused_conv, "),
        ("--ship --device cpu", "for GPUs only"),
        ("--device cuda:99", "no device"),
    ],
)
def test_a_mistake_is_one_line(arguments, message, capsys):
    assert main(["tune", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_command_needs_no_extra():
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["diffusers", "transformers", "accelerate", "huggingface_hub", "triton"]))
        from colofast.cli import main
        assert main(["tune", "--help"]) == 0 and "torch" not in sys.modules
        sys.exit(main(["tune", "--op", "modulated_norm", "--device", "cpu"]))
    """
    result = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True)
    assert result.returncode == 0 and b"| modulated_norm | float32 train" in result.stdout, result.stderr
