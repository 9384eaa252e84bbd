import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import colofast
from colofast.models.endogen.transformer import rope_table
from colofast.ops.decode_layer import LayerWeights, cached_attention, decode_layer_, decode_logits
from tests import checks
from tests.decoding import ROUTES, layer_inputs, layer_outputs, on_kernels


def check_layer(inputs, position, route=None, **configs):
    with on_kernels(route, **configs), checks.poisoned():
        ours = layer_outputs(inputs, position)
    with colofast.backend("torch"):
        plain, exact = layer_outputs(inputs, position), layer_outputs(inputs, position, torch.float64)
    checks.assert_as_accurate(ours[0], plain[0], exact[0], name="x")
    checks.assert_as_accurate(ours[1].to(ours[0].dtype), plain[1].to(ours[0].dtype), exact[1], name="logits")
    checks.assert_as_accurate(*(cache[:, :, :, position] for _, _, cache in (ours, plain, exact)), name="cache")
    others = torch.arange(inputs[1].shape[3]) != position
    torch.testing.assert_close(ours[2][:, :, :, others], inputs[1][:, :, :, others], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("route", ROUTES)
def test_each_route_matches_the_reference(device, dtype, route):
    check_layer(
        layer_inputs(3, 3, 24, 200, 40, device, dtype), 40, route, decode_attention={"SPLITS": 2, "BLOCK_T": 16}
    )


@pytest.mark.parametrize(("position", "splits"), [(0, 3), (1, 11), (48, 11)])
def test_splits_may_be_empty_or_uneven(device, position, splits):
    inputs = layer_inputs(1, 2, 16, 64, position, device, torch.float32)
    check_layer(inputs, position, "matvec", decode_attention={"SPLITS": splits, "BLOCK_T": 4})


@pytest.mark.parametrize(("route", "rows", "tile"), [("matvec", 5, 4), ("tensor_cores", 17, 16)])
def test_the_gpu_tiles_cover_every_row_and_column(device, route, rows, tile):
    inputs = layer_inputs(rows, 1, 12, 21, 7, device, torch.float32, vocab=19)
    tiles = {f"decode_{product}": {"BLOCK_N": tile} for product in ("qkv", "wo", "swiglu", "w2", "logits")}
    check_layer(inputs, 7, route, decode_attention={"SPLITS": 2}, **tiles)


@settings(max_examples=5)
@given(st.integers(1, 3), st.sampled_from([8, 20, 72]), st.integers(1, 300), st.integers(0, 48), st.integers(1, 3))
def test_any_size(device, rows, dim, hidden, position, splits):
    check_layer(
        layer_inputs(rows, 2, dim, hidden, position, device, torch.float32),
        position,
        decode_attention={"SPLITS": splits},
    )


def test_large_scores_do_not_overflow(device):
    inputs = layer_inputs(1, 2, 16, 64, 30, device, torch.float32)
    inputs[1][0] *= 300
    check_layer(inputs, 30, decode_attention={"SPLITS": 4, "BLOCK_T": 4})


def test_the_reference_takes_its_position_from_the_device_too():
    inputs = layer_inputs(2, 2, 16, 64, 9, "cpu", torch.float32)
    torch.testing.assert_close(layer_outputs(inputs, torch.tensor(9))[:2], layer_outputs(inputs, 9)[:2])


@pytest.mark.parametrize("position", [-1, 49])
def test_a_position_outside_the_cache_writes_nothing(device, position):
    inputs = layer_inputs(1, 2, 16, 64, 49, device, torch.float32)
    with on_kernels():
        assert torch.equal(layer_outputs(inputs, torch.tensor(position, device=device))[2], inputs[1])


def test_a_cache_past_32_bit_offsets(device):
    cache = torch.empty(2, 3, 1, 2**25, 16, dtype=torch.float16, device=device)  # only the pages in use are touched
    near, rope = torch.randn(2, 3, 1, 4, 16).to(cache), rope_table(2, 16).to(device)
    cache[:, :, :, :4] = near
    qkv = torch.randn(3, 48).to(cache)
    with on_kernels():
        assert torch.equal(cached_attention(qkv, rope, cache, 3), cached_attention(qkv, rope, near, 3))
    assert torch.equal(cache[:, :, :, :4], near)


def test_weights_that_the_kernels_cannot_read_are_refused(device):
    inputs = layer_inputs(1, 2, 16, 64, 3, device, torch.float32)
    inputs[5] = inputs[5].T.contiguous().T
    with on_kernels(), pytest.raises(ValueError, match="contiguous"):
        layer_outputs(inputs, 3)


def test_the_custom_ops_declare_what_they_write(device):
    x, cache, head, *weights = layer_inputs(1, 1, 16, 32, 49, device, torch.float32, vocab=9)
    rope = rope_table(7, 16).to(device)
    with on_kernels(), checks.RecordCustomOps() as recorded:
        decode_layer_(x, LayerWeights(*weights), rope, cache, 3, 1e-5)
        cached_attention(x.repeat(1, 3), rope, cache, 4)
        decode_logits(x, weights[0], head, 1e-5)
    assert len(recorded.calls) == 3
    for func, args in recorded.calls:
        torch.library.opcheck(func, args, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 8, 64, 130])
@pytest.mark.parametrize(("heads", "hidden"), [(12, 2048), (20, 3584)])
def test_released_sizes(device, rows, heads, hidden):
    check_layer(layer_inputs(rows, heads, 64, hidden, 777, device, torch.bfloat16, 1024, 16384), 777)
