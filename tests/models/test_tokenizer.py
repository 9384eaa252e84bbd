from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import colofast
from colofast.models import EndoGenConfig, VQTokenizer, VQTokenizerConfig
from colofast.models.sgp import check_tokenizer, decode_clips, encode_clips, pack_frames, unpack_frames
from tests.checks import RecordCustomOps, relative_error
from tests.models.endogens import random_endogen, random_tokenizer

SLOW_IF_INTERPRETED = [] if torch.cuda.is_available() else [pytest.mark.slow]


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=SLOW_IF_INTERPRETED)])
def test_tokens_and_images_are_those_of_the_released_code(shared, device, backend):
    case = load_file(shared / "conformance" / "endogen_vq.safetensors")
    tokenizer = VQTokenizer.from_checkpoint(shared / "conformance" / "endogen_vq.pt").to(device)
    with colofast.backend(backend), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert torch.equal(tokenizer.encode(case["images"]).cpu(), case["tokens"])
        assert relative_error(tokenizer.decode(case["tokens"]), case["decoded"]) < 1e-4


def test_vq16_has_llamagens_size_and_is_read_back_from_its_shapes():
    with torch.device("meta"):
        tokenizer = VQTokenizer(VQTokenizerConfig.preset("VQ-16"))
    assert round(sum(weight.numel() for weight in tokenizer.parameters()) / 1e6) == 72
    assert VQTokenizer.from_released(tokenizer.state_dict()).config == tokenizer.config
    assert tokenizer.config.downscale == 16


def test_results_and_gradients_agree_between_back_ends(device):
    tokenizer, images = random_tokenizer().to(device), torch.randn(1, 3, 8, 4, device=device)

    def gradients():
        reconstruction, loss = tokenizer(images)
        found = torch.autograd.grad(reconstruction.square().mean() + loss, list(tokenizer.parameters()))
        return torch.cat([x.flatten() for x in (reconstruction, *found)])

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with colofast.backend("triton"), RecordCustomOps() as recorded:
            ours = gradients()
        with colofast.backend("torch"):
            assert relative_error(ours, gradients()) < 1e-4
    assert any("group_norm_silu" in str(op) for op, _ in recorded.calls)


def test_a_cast_keeps_the_codebook_and_so_the_digest():
    tokenizer = random_tokenizer()
    digest = tokenizer.codebook_digest()
    assert tokenizer.bfloat16().codebook_digest() == digest != random_tokenizer().codebook_digest()
    assert tokenizer.decode(tokenizer.encode(torch.zeros(1, 3, 8, 8))).dtype == torch.bfloat16


def test_images_do_not_depend_on_their_batch(monkeypatch):
    tokenizer, images = random_tokenizer(), torch.randn(3, 3, 8, 12)
    tokens = tokenizer.encode(images)
    decoded = tokenizer.decode(tokens)
    monkeypatch.setattr(tokenizer, "images_at_once", lambda *_: 1)
    assert torch.equal(tokenizer.encode(images), tokens)
    torch.testing.assert_close(tokenizer.decode(tokens), decoded)
    assert tokenizer.encode(images[:0]).shape == (0, 2, 3)
    assert tokenizer.decode(tokens[:0]).shape == (0, 3, 8, 12)


@given(side=st.integers(1, 8), height=st.integers(1, 3), width=st.integers(1, 3))
def test_frame_f_is_cell_f_div_n_f_mod_n(side, height, width):
    clips = torch.randn(2, side**2, height, width, 3)
    mosaics = pack_frames(clips)
    for frame in range(side**2):
        row, column = divmod(frame, side)
        cell = mosaics[:, row * height : (row + 1) * height, column * width : (column + 1) * width]
        assert torch.equal(cell, clips[:, frame])
    assert torch.equal(unpack_frames(mosaics, side**2), clips)


class OneTokenForEachGrey(VQTokenizer):
    """A token is the grey level of its 16x16 square."""

    def encode(self, images):
        return (images[:, 0, ::16, ::16] * 127.5 + 127.5).round().long()

    def decode(self, tokens):
        return (tokens / 127.5 - 1).repeat_interleave(16, 1).repeat_interleave(16, 2)[:, None].expand(-1, 3, -1, -1)


@pytest.mark.parametrize("sgp", [True, False])
@pytest.mark.parametrize(("frames", "size"), [(16, 128), (64, 128), (16, 256)])
def test_token_order_at_the_papers_sizes(frames, size, sgp):
    config, tokenizer = EndoGenConfig(sgp=sgp).sized(frames, size, size), OneTokenForEachGrey(random_tokenizer().config)
    clips = torch.arange(2 * frames, dtype=torch.uint8).view(2, frames, 1, 1, 1).expand(-1, -1, size, size, 3)
    tokens, each = encode_clips(clips, config, tokenizer), size // 16
    row, column = torch.arange(config.tokens) // config.grid_size, torch.arange(config.tokens) % config.grid_size
    owner = row // each * (config.grid_size // each) + column // each if sgp else torch.arange(config.tokens) // each**2
    assert torch.equal(tokens, torch.stack([owner, owner + frames]))
    assert torch.equal(decode_clips(tokens, config, tokenizer), clips)


def test_a_tokenizer_must_fit_its_model():
    tokenizer = random_tokenizer()
    config = replace(random_endogen().config, codebook=tokenizer.codebook_digest())
    check_tokenizer(config, tokenizer, "own")
    for other, message in [
        (random_tokenizer(vocab_size=41), "41 codes, each for 4x4 pixels, and the model needs 40"),
        (random_tokenizer(patch_size=4), "each for 8x8 pixels"),
        (random_tokenizer(), "codebook is not the one that the model was trained on"),
    ]:
        with pytest.raises(ValueError, match=f"the tokenizer other does not fit the model: .*{message}"):
            check_tokenizer(config, other, "other")


def test_bad_input():
    tokenizer = random_tokenizer()
    for images in torch.zeros(1, 3, 6, 8), torch.zeros(1, 8, 8, 3), torch.zeros(1, 3, 8, 8, dtype=torch.uint8):
        with pytest.raises(ValueError, match="multiples of 4"):
            tokenizer.encode(images)
    with pytest.raises(ValueError, match="NaN or infinity"):
        tokenizer.encode(torch.full((1, 3, 8, 8), torch.nan))
    with pytest.raises(ValueError, match="tokens must be from 0 to 39, and got 40"):
        tokenizer.decode(torch.full((1, 2, 2), 40))
    with pytest.raises(ValueError, match=r"\(batch, rows, columns\)"):
        tokenizer.decode(torch.zeros(1, 4, dtype=torch.long))
