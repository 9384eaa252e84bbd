"""NaN and infinity from an autoencoder give the right frames or an error, never black or white frames."""

import copy

import numpy as np
import pytest
import torch

from colofast.models import PixelCodec, chunks
from colofast.pipelines import decoding
from tests.pipelines.streams import start, take

BAD_VALUES = [torch.nan, torch.inf, -torch.inf]


@pytest.mark.parametrize("value", BAD_VALUES)
def test_a_decoder_that_is_damaged_after_capture_stops_calls_and_streams(pipe, graph_device, value):
    pipe.to(graph_device)
    stream, latents = start(pipe), pipe(num_inference_steps=1).latents[0]
    take(stream, 9)
    bias = pipe.codec.vae.decoder.conv_out.bias.data
    bias[1] = value
    for run in lambda: pipe(num_inference_steps=1), lambda: take(stream, 9), lambda: pipe.codec.decode(latents):
        with pytest.raises(ValueError, match=r"decoding gave NaN or infinity.*the VAE .* is damaged"):
            run()
    bias[1] = 0
    assert pipe(num_inference_steps=1).frames.any() and pipe.decoder_graphs.captures == 1


@pytest.mark.parametrize("frame", range(3))
def test_an_overflow_in_any_one_chunk_is_found(pipe, graph_device, monkeypatch, frame):
    def overflow(own, index, timestep, tensors):
        tensors["latents"][0, frame] = 3e38  # finite until the VAE's scale is undone

    for name in "CHUNK_PIXELS_CPU", "CHUNK_PIXELS_GPU":
        monkeypatch.setattr(chunks, name, 1)
    monkeypatch.setattr(decoding, "MAX_CHUNKS_IN_FLIGHT", 2)
    with pytest.raises(ValueError, match="decoding gave NaN"):
        pipe.to(graph_device)(num_inference_steps=1, callback_on_step_end=overflow)


@pytest.mark.parametrize("value", BAD_VALUES)
@pytest.mark.parametrize("channel", [0, 7], ids=["mean", "variance"])
def test_a_damaged_encoder(pipe, value, channel):
    pipe.codec.vae.quant_conv.bias.data[channel] = value
    with pytest.raises(ValueError, match="encoding gave NaN or infinity"):
        pipe.codec.encode(torch.zeros(2, 16, 16, 3, dtype=torch.uint8))


@pytest.mark.parametrize("value", BAD_VALUES)
def test_one_bad_value_in_a_codecs_input(pipe, value):
    for own in pipe.codec, PixelCodec():
        frames, latents = torch.zeros(2, 16, 16, 3), torch.zeros(2, own.channels, 2, 2)
        frames[1, 0, 0, 0] = latents[1, 0, 0, 0] = value
        for work, given in (own.encode, frames), (own.decode, latents):
            with pytest.raises(ValueError, match="NaN or infinity: its input holds some"):
                work(given)


def overflow_fp16(coder):
    """Activations past 65,504 from weights that fp16 holds. The norm that follows takes the scale out again."""
    first = coder.conv_in
    first.weight.data *= 6e4 / first.weight.abs().max()


def test_an_upcast_encoder_is_exact_and_leaves_the_weights_as_they_were(pipe):
    codec, frames = pipe.codec, torch.randint(256, (1, 16, 16, 3))
    overflow_fp16(codec.vae.encoder)
    exact = copy.deepcopy(codec.half()).float()
    addresses = [weight.data_ptr() for weight in codec.parameters()]
    with codec.upcast_encoder():
        torch.testing.assert_close(codec.encode(frames), exact.encode(frames), rtol=0, atol=0)
    assert codec.is_half and addresses == [weight.data_ptr() for weight in codec.parameters()]


def test_a_vae_that_overflows_fp16_gives_the_right_frames(pipe, graph_device):
    pipe.to(graph_device, torch.float32)
    for coder in pipe.codec.vae.encoder, pipe.codec.vae.decoder:
        overflow_fp16(coder)
    exact = copy.deepcopy(pipe.codec.half()).float()

    def in_fp16(work):
        pipe.codec.half()
        result = work()
        assert not pipe.codec.is_half  # so it did overflow
        return result

    def same(frames, expected):
        return np.abs(np.asarray(frames).astype(int) - np.asarray(expected)).max() <= 1

    clips = in_fp16(lambda: pipe(num_inference_steps=1, num_clips=2))
    expected = exact.decode(clips.latents.flatten(0, 1)).cpu()
    assert same(clips.frames.reshape(expected.shape), expected) and expected.float().std() > 10
    assert same(in_fp16(lambda: pipe.codec.decode(clips.latents.flatten(0, 1))).cpu(), expected)
    assert same(in_fp16(lambda: take(start(pipe), 9)), take(start(pipe), 9))
    torch.testing.assert_close(in_fp16(lambda: pipe.codec.encode(expected)), exact.encode(expected))
