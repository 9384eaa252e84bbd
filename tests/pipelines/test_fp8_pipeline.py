import copy

import numpy as np
import pytest
import torch

import colofast
from colofast.models.colodiff import fp8 as colodiff_fp8
from colofast.ops import fp8
from tests import checks
from tests.pipelines.streams import pixel_pipe, seeded, start, take

pytestmark = pytest.mark.filterwarnings("ignore:a CPU only imitates fp8")


def sample(pipe, **options):
    return pipe("polyp", generator=seeded(), num_inference_steps=2, **options).latents


def test_it_is_near_the_exact_result_and_leaves_the_model_alone(fp8_device):
    pipe = pixel_pipe().to(fp8_device)
    exact, keys = sample(pipe), list(pipe.model.state_dict())
    pipe.fp8 = True
    assert 2e-3 < checks.relative_error(sample(pipe), exact) < 0.1
    assert list(pipe.model.state_dict()) == keys
    pipe.fp8 = False
    assert torch.equal(sample(pipe), exact)


def test_with_the_rounding_taken_out_it_is_the_same_model(monkeypatch):
    pipe = pixel_pipe()
    exact = sample(pipe, guidance_scale=2)
    monkeypatch.setattr(fp8, "FP8", torch.float16)
    pipe.fp8 = True
    assert checks.relative_error(sample(pipe, guidance_scale=2), exact) < 1e-3


def test_the_kernels_quantise_without_a_pass_of_their_own(fp8_device):
    pipe = pixel_pipe(frames=2).to(fp8_device)
    exact = sample(pipe)
    pipe.fp8, pipe.cuda_graphs = True, False
    with colofast.backend("triton"), checks.RecordCustomOps() as recorded:
        assert checks.relative_error(sample(pipe), exact) < 0.1
    has_gelu = [arguments[1] for op, arguments in recorded.calls if op is torch.ops.colofast.to_fp8.default]
    assert has_gelu == [False] * 3 + [True] * 4  # the weights once, then each block's GELU in each step


def test_derived_weights_are_never_stale(fp8_device, graph_device):
    pipe = pixel_pipe().to(graph_device)
    pipe.fp8 = True

    def negate(own, index, *_):
        own.model.blocks[1].mlp.fc2.weight.data.neg_()

    with torch.inference_mode():
        first = sample(pipe)
    negate(pipe, 0)
    second = sample(pipe)
    assert not torch.equal(first, second) and pipe.model_graphs.captures == 1
    fresh = type(pipe)(copy.deepcopy(pipe.model), pipe.codec, cuda_graphs=False, fp8=True)
    assert torch.equal(second, sample(fresh))
    assert not torch.equal(sample(pipe, callback_on_step_end=negate), second)
    pipe.model = pixel_pipe(depth=3, width=48).to(graph_device).model
    assert sample(pipe).isfinite().all()


def test_a_stream_takes_it():
    pipe = pixel_pipe()
    exact = take(start(pipe), 10).astype(int)
    pipe.fp8 = True
    assert 0 < np.abs(take(start(pipe), 10) - exact).mean() < 3


def test_load_takes_it_and_a_cpu_says_that_it_imitates(tmp_path):
    pixel_pipe().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="a CPU only imitates fp8"):
        sample(colofast.load(tmp_path, "cpu", fp8=True))


def test_what_it_cannot_serve_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="multiples of 16, not 24"):
        pixel_pipe(width=24).fp8 = True
    pipe = pixel_pipe()
    pipe.fp8 = True
    for layer in pipe.model.blocks[1].attn.qkv, pipe.model.blocks[1].mlp:
        with layer.register_forward_hook(print), pytest.raises(ValueError, match="a hook or an adapter in block 1"):
            sample(pipe)
    monkeypatch.setattr(fp8, "capability", lambda device: (8, 0))
    monkeypatch.setattr(
        colodiff_fp8, "linear_obstacle", lambda _, *rest: fp8.linear_obstacle(torch.device("cuda"), *rest)
    )
    with pytest.raises(ValueError, match=r"cannot use fp8: .* this GPU has 8\.0; leave out --fp8"):
        pipe.fp8 = True
