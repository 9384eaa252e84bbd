import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import colofast
from colofast.models import chunks
from colofast.pipelines import decoding
from colofast.pipelines.colodiff import denoiser as colodiff_denoiser
from colofast.pipelines.colodiff import pipeline as colodiff
from colofast.pipelines.labels import label_indices
from colofast.sampling import SAMPLERS, History, plan_steps
from tests.checks import relative_error
from tests.models.subjects import ATTRIBUTES, random_model


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def sample(pipe, label="polyp", seed=0, **options):
    return pipe(label, **{"generator": seeded(seed), "num_inference_steps": 3} | options)


def test_frames_are_the_decoded_latents(pipe):
    clips = sample(pipe, num_clips=2)
    assert (clips.frames.shape, clips.frames.dtype) == ((2, 3, 32, 48, 3), np.uint8)
    images = pipe.codec.vae.decode(clips.latents[1] / 0.18215).sample
    expected = (images.permute(0, 2, 3, 1) * 127.5 + 127.5).clamp(0, 255)
    assert (torch.from_numpy(clips.frames[1]) - expected).abs().max() < 0.51


def test_guidance_follows_its_formula(pipe):
    latents = start = torch.randn(1, 3, 4, 4, 6)
    for step in plan_steps(3, "ddim", "v"):
        timesteps = torch.tensor([step.timestep])
        null = pipe.model(latents, timesteps)
        latents = step.advance(latents, null + 2.5 * (pipe.model(latents, timesteps, torch.tensor([[1, 3]])) - null))
    assert relative_error(sample(pipe, latents=start, guidance_scale=2.5, sampler="ddim").latents, latents) < 1e-5


def test_the_null_pass_is_skipped_at_guidance_one(pipe):
    batches = []
    pipe.model.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    for scale in 1, 2:
        sample(pipe, guidance_scale=scale, num_inference_steps=1)
    assert batches == [1, 2]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_clip_with_its_own_generator_ignores_the_rest_of_the_batch(pipe, sampler):
    options = {"sampler": sampler, "guidance_scale": 2}
    together = sample(pipe, ["nbi", "polyp"], generator=[seeded(1), seeded(2)], **options).latents
    assert relative_error(together[1:], sample(pipe, "polyp", 2, **options).latents) < 1e-5


def test_decoding_in_chunks_changes_nothing(pipe, monkeypatch):
    whole = sample(pipe).frames
    monkeypatch.setattr(chunks, "CHUNK_PIXELS_CPU", 2 * 32 * 48)
    assert np.abs(sample(pipe).frames.astype(int) - whole).max() <= 1


def test_modulation_is_one_product_for_all_steps_within_a_bound(pipe, monkeypatch):
    sizes = []
    pipe.model.modulation.register_forward_hook(lambda layer, inputs, out: sizes.append(out.shape[1]))
    at_once = sample(pipe, num_inference_steps=10, guidance_scale=2).latents
    monkeypatch.setattr(colodiff_denoiser, "MAX_MODULATION_VALUES", 4 * 2 * pipe.model.modulation.out_features)
    assert relative_error(sample(pipe, num_inference_steps=10, guidance_scale=2).latents, at_once) < 1e-5
    assert sizes == [10, 4, 4, 2]


@pytest.mark.filterwarnings("ignore:this model was trained on")
def test_only_products_attention_and_norms_touch_the_tokens(pipe, device):
    class Writers(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            out = result[0] if isinstance(result, list | tuple) else result
            if not func.is_view and out.ndim and out.shape[-1] in (32, 96, 128):  # the model's widths
                names.append(func.overloadpacket.__name__)
            return result

    names = []
    pipe.to(device).cuda_graphs = False
    with pipe.sampling(), colofast.backend("triton"):
        shape, steps = (1, 2, 4, 2, 2), plan_steps(2, prediction="v")  # not the size that it has codes for
        denoiser = colodiff_denoiser.Denoiser(pipe, colodiff_denoiser.Workspace(), shape, [[0, 0]], steps, 1)
        latents = denoiser.advance(torch.randn(shape, device=device), 0)
        with Writers():
            denoiser.advance(latents, 1)
    assert names.count("modulated_norm") == 5
    assert set(names) <= {"modulated_norm", "addmm", "_addmm_activation", "gelu_linear"}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_many_clips_go_in_turn_and_each_is_started_before_the_last_is_waited_for(pipe, monkeypatch, sampler):
    def three():
        return sample(pipe, ["nbi", "polyp", None], generator=[seeded(n) for n in range(3)], sampler=sampler)

    together, events, wait = three(), [], decoding.Decoding.frames
    monkeypatch.setattr(colodiff, "BATCH_TOKENS", 2 * 3 * 6)
    monkeypatch.setattr(decoding, "MAX_CHUNKS_IN_FLIGHT", 2)
    monkeypatch.setattr(chunks, "CHUNK_PIXELS_CPU", 32 * 48)
    monkeypatch.setattr(decoding.Decoding, "frames", lambda own: events.append("wait") or wait(own))
    pipe.model.register_forward_pre_hook(lambda _, inputs: events.append(len(inputs[0])))
    in_turn = three()
    assert events == [2, 2, 2, 1, 1, 1, "wait", "wait"]
    assert relative_error(in_turn.latents, together.latents) < 1e-5
    assert np.abs(in_turn.frames.astype(int) - together.frames).max() <= 1


@pytest.mark.gpu
def test_decoding_beside_the_next_clip_changes_nothing(pipe, monkeypatch):
    pipe.to("cuda")
    alone = np.concatenate([sample(pipe, seed=seed).frames for seed in range(20)])
    monkeypatch.setattr(colodiff, "BATCH_TOKENS", 1)
    assert np.array_equal(sample(pipe, generator=[seeded(seed) for seed in range(20)]).frames, alone)


@pytest.mark.parametrize("part", ["model", "codec"])
def test_running_out_of_memory_says_what_to_lower(pipe, part):
    def exhaust(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    with getattr(pipe, part).register_forward_hook(exhaust):
        for run in lambda: sample(pipe), lambda: next(pipe.stream(num_inference_steps=1)):
            with pytest.raises(torch.OutOfMemoryError, match=r"lower height and width, .* Tried to allocate 2 GiB"):
                run()
    assert sample(pipe).frames.any()


def test_callback_sees_each_step_and_may_replace_the_latents(pipe):
    seen = []

    def callback(own, index, timestep, tensors):
        seen.append((own, index, timestep))
        return {"latents": torch.zeros_like(tensors["latents"])} if index == 2 else None

    assert not sample(pipe, callback_on_step_end=callback).latents.any()
    assert seen == [(pipe, 0, 999), (pipe, 1, 666), (pipe, 2, 332)]


def test_a_callback_that_changes_the_model_is_heeded_at_the_next_step(pipe):
    def change(own, index, *_):
        own.model.modulation.bias.data.neg_()

    expected = start = torch.randn(1, 3, 4, 4, 6)
    history = History()
    for step in plan_steps(2, prediction="v"):
        expected = step.advance(expected, pipe.model(expected, torch.tensor([step.timestep])), history=history)
        change(pipe, 0)
    actual = sample(pipe, None, latents=start, num_inference_steps=2, callback_on_step_end=change).latents
    assert relative_error(actual, expected) < 1e-5


def test_another_size_runs_and_says_how_to_fine_tune(pipe):
    with pytest.warns(UserWarning, match="--init MODEL --size 16x48 --frames 5") as caught:
        assert sample(pipe, height=48, width=16, num_frames=5).frames.shape == (1, 5, 48, 16, 3)
    assert caught[0].filename == __file__


def test_unconditional_model(pipe):
    pipe.model = random_model(attributes={}, learn_variance=True)
    assert sample(pipe, None, sampler="ancestral", guidance_scale=3).frames.std() > 0
    with pytest.raises(ValueError, match="unconditional"):
        sample(pipe)


@pytest.mark.parametrize(
    ("label", "indices"),
    [(None, [2, 3]), ("polyp", [1, 3]), ("nbi", [2, 1]), ({"modality": "normal", "finding": "polyp"}, [1, 2])],
)
def test_labels(label, indices):
    assert label_indices(label, ATTRIBUTES) == indices


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "ulcer"}, "unknown label 'ulcer'; this model knows finding: normal, polyp; modality: wl, nbi"),
        ({"label": "normal"}, "write finding=normal or modality=normal"),
        ({"label": {"finding": "nbi"}}, "unknown finding 'nbi'"),
        ({"label": {"site": "cecum"}}, "unknown attribute 'site'"),
        ({"label": ["polyp"], "num_clips": 2}, "1 labels for 2 clips"),
        ({"generator": [seeded(0)], "num_clips": 2}, "1 generators for 2 clips"),
        ({"width": 100, "height": 64}, "multiples of 16, not 100x64; try 96x64 or 112x64"),
        ({"width": 65536}, "from 1 to 4096"),
        ({"num_frames": 0}, "from 1 to 256"),
        ({"num_clips": 10**9}, "clips of this size"),
        ({"latents": torch.zeros(1, 3, 5, 4, 6)}, r"latents must be shaped \(1, 3, 4, 4, 6\)"),
        ({"guidance_scale": float("nan")}, "finite"),
    ],
)
def test_bad_input(pipe, options, message):
    with pytest.raises(ValueError, match=message):
        sample(pipe, **options)


def test_damaged_weights_give_an_error_and_not_black_frames(pipe):
    pipe.model.head.bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN or infinity"):
        sample(pipe)


@pytest.mark.gpu
def test_half_precision_graphs_match_the_cpu(pipe):
    expected = sample(pipe, guidance_scale=2, sampler="ancestral")
    actual = sample(pipe.to("cuda"), guidance_scale=2, sampler="ancestral")
    assert (pipe.dtype, pipe.model_graphs.captures, pipe.decoder_graphs.captures) == (torch.float16, 1, 1)
    assert relative_error(actual.latents, expected.latents) < 1e-2
    assert np.abs(actual.frames.astype(int) - expected.frames).mean() < 1


def test_new_values_need_no_capture_and_are_never_stale(pipe, graph_device):
    def check(captures, **options):
        pipe.cuda_graphs = True
        frames = sample(pipe, **options).frames
        pipe.cuda_graphs = False
        assert np.array_equal(frames, sample(pipe, **options).frames)
        assert (pipe.model_graphs.captures, pipe.decoder_graphs.captures) == (captures, 1)
        return frames

    pipe.to(graph_device)
    first = check(1)
    kept = first.copy()
    others = [check(1, label="nbi"), check(1, seed=5), check(1, num_inference_steps=7, sampler="ancestral")]
    others += [check(2, guidance_scale=2), check(2, guidance_scale=4)]
    pipe.model.blocks[0].attn.lam.data.add_(1)
    pipe.codec.vae.decoder.up_blocks[0].upsamplers[0].conv.weight.data.neg_()
    others.append(check(2))
    assert np.array_equal(first, kept)
    assert len({frames.tobytes() for frames in [first, *others]}) == 7
