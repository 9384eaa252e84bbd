import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import colofast
from colofast.ops import to_uint8_frames
from tests import checks

BACKENDS = pytest.mark.parametrize("backend", ["triton", "torch"])


def check(images, backend="triton"):
    """Equal to what diffusers' image processor makes of the images in fp32, with NaN as black."""
    unit = np.nan_to_num((images.float().cpu().numpy() / 2 + 0.5).clip(0, 1))
    with colofast.backend(backend), checks.poisoned():
        frames = to_uint8_frames(images)
    assert frames.dtype == torch.uint8 and frames.is_contiguous()
    np.testing.assert_array_equal(frames.cpu().numpy(), (unit * 255).round().transpose(0, 2, 3, 1))


@BACKENDS
def test_every_16_bit_value(device, dtype, backend):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype if dtype.itemsize == 2 else torch.float16)
    check(torch.cat([values, values[:2]]).view(1, 3, 2, -1).to(device, dtype), backend)


@given(st.permutations(range(4)), st.integers(0, 2), st.integers(1, 3), st.integers(1, 400), st.integers(1, 2))
def test_any_strides(device, order, count, height, width, step):
    images = torch.randn(count, 3, height, width).to(device)
    check(images.permute(order).contiguous().permute(np.argsort(order).tolist())[..., ::step])


@pytest.mark.parametrize("dim", range(4))
def test_strides_past_int32(device, dim):
    check(checks.spread_past_int32(torch.randn(3, 3, 3, 3).to(device, torch.float16), dim))


@BACKENDS
def test_leaves_its_input_and_traces(device, backend):
    images = torch.randn(1, 3, 2, 5).to(device).requires_grad_()
    before = images.detach().clone()
    with colofast.backend(backend):
        compiled = torch.compile(to_uint8_frames, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(images), to_uint8_frames(images))
    assert torch.equal(images, before)


@pytest.mark.parametrize("images", [torch.zeros(1, 4, 4, 3), torch.zeros(3, 3, 4), torch.zeros(1, 3, 4, 4).byte()])
def test_bad_input(images):
    with pytest.raises(ValueError, match=r"floating point and shaped \(N, 3, H, W\), and got"):
        to_uint8_frames(images)


@pytest.mark.gpu
def test_more_rows_than_a_grid_axis_holds(device):
    check(torch.randn(130, 3, 512, 16, device=device))


@pytest.mark.gpu
def test_graph_replay(device):
    checks.check_graph_replay(to_uint8_frames, [torch.randn(2, 3, 512, 640, device=device).half()])
