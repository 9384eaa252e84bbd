from pathlib import Path

import numpy as np
import pytest
import torch

import colofast
from colofast.pipelines import EndoGenPipeline, load_tokenizer
from colofast.store import load_model, save_model
from tests.models.endogens import random_endogen, random_tokenizer

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def pipe(tmp_path):
    tokenizer = random_tokenizer()
    save_model(tmp_path / "tokenizer", tokenizer)
    model = random_endogen(codebook=tokenizer.codebook_digest())
    return EndoGenPipeline(model, tokenizer, str(tmp_path / "tokenizer"), fps=12.5)


def seeded(*seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def test_frames_are_the_decoded_tokens_of_those_labels_and_settings(pipe):
    settings = {"guidance_scale": 2.0, "top_k": 9, "top_p": 0.8, "temperature": 1.5}
    clips = pipe(["polyp", None], generator=seeded(1, 2), **settings)
    assert torch.equal(clips.latents, pipe.model.generate(torch.tensor([1, 2]), generator=seeded(1, 2), **settings))
    assert (clips.frames.shape, clips.frames.dtype, clips.fps) == ((2, 4, 8, 8, 3), np.uint8, 12.5)
    assert np.array_equal(clips.frames, pipe.decode(clips.latents))
    assert pipe.encode(clips.frames).shape == (2, 16)


def test_an_unconditional_model_runs(pipe):
    pipe.model = random_endogen(attributes={})
    assert pipe(num_clips=2, guidance_scale=2).frames.shape == (2, 4, 8, 8, 3)


def test_another_size_runs_with_a_warning(pipe):
    with pytest.warns(UserWarning, match="trained on 4 frames of 8x8.*--size 4x4 --frames 9"):
        assert pipe("polyp", height=4, width=4, num_frames=9).frames.shape == (1, 9, 4, 4, 3)
    with pytest.warns(UserWarning, match="number of steps is ignored"):
        assert pipe("polyp", num_inference_steps=10).frames.shape == (1, 4, 8, 8, 3)


def test_the_callback_follows_the_tokens(pipe):
    calls = []
    with pytest.warns(UserWarning, match="trained on"):
        pipe(num_frames=16, callback_on_step_end=lambda pipe, index, done, _: calls.append((index, done)))
    assert len(calls) > 1
    assert calls[-1] == (len(calls) - 1, 64)


def test_round_trip_and_a_moved_tokenizer(pipe, tmp_path):
    pipe.save_pretrained(tmp_path / "model")
    (tmp_path / "tokenizer").rename(tmp_path / "moved")
    with pytest.raises(ValueError, match=r"cannot load the tokenizer .*--tokenizer names another"):
        colofast.load(tmp_path / "model")
    loaded = colofast.load(tmp_path / "model", "cpu", tokenizer=tmp_path / "moved")
    assert (loaded.model.config, loaded.fps) == (pipe.model.config, 12.5)
    assert np.array_equal(loaded("polyp", generator=seeded(1)).frames, pipe("polyp", generator=seeded(1)).frames)


def test_the_wrong_kind_of_folder_or_part_is_named(pipe, tmp_path):
    model = tmp_path / "model"
    pipe.save_pretrained(model)
    save_model(tmp_path / "other", random_tokenizer())
    for call, message in [
        (lambda: colofast.load(model, tokenizer=tmp_path / "other"), "does not fit the model"),
        (lambda: colofast.load(model, tokenizer=model), "class EndoGen, and this needs VQTokenizer"),
        (lambda: colofast.load(model, vae="none"), "takes tokenizer, not vae"),
        (lambda: colofast.load(tmp_path / "other"), "class VQTokenizer, which generates no video"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"label": "ulcer"}, "unknown label 'ulcer'.*normal, polyp"),
        ({"num_frames": 5}, "5 frames do not fill a square grid"),
        ({"height": 8, "width": 12}, "square"),
        ({"label": ["polyp"], "num_clips": 2}, "1 labels for 2 clips"),
        ({"num_clips": 0}, "one call makes from 1"),
    ],
)
def test_mistakes_are_refused_before_sampling(pipe, arguments, message):
    pipe.model.generate = None
    with pytest.raises(ValueError, match=message):
        pipe(**arguments)


def test_a_damaged_tokenizer_gives_no_black_video(pipe):
    pipe.tokenizer.decoder.conv_out.bias.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="decoding gave NaN"):
        pipe("polyp")


def test_half_precision(pipe, device):
    pipe.to(device, torch.bfloat16)
    assert pipe("polyp").frames.std() > 0


def test_the_first_stored_endogen_and_tokenizer_still_open():
    model, _, fps = load_model(FIXTURES / "endogen_v2")
    pipe = EndoGenPipeline(model, load_tokenizer(FIXTURES / "tokenizer_v2"), fps=fps)
    assert pipe("polyp", temperature=0).latents.tolist() == [[5, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2]]
