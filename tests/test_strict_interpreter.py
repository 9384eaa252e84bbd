import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="kernels run on the GPU, not in the interpreter")


@triton.jit
def _copy(x_ptr, out_ptr, read_stride, write_stride, read_count, write_count):
    lanes = tl.arange(0, 4)
    x = tl.load(x_ptr + tl.program_id(1) * read_stride + lanes, lanes < read_count)
    tl.store(out_ptr + tl.program_id(1) * write_stride + lanes, x, lanes < write_count)


@triton.jit
def _arithmetic(a_ptr, b_ptr, out_ptr, product_ptr):
    offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    a, b = tl.load(a_ptr + offsets), tl.load(b_ptr + offsets)
    tl.store(out_ptr + offsets, tl.where(a < b, a * b + 0.5, -a))
    tl.store(product_ptr + offsets, tl.dot(a, b))


def test_two_programs_that_write_one_address_are_caught():
    with pytest.raises(AssertionError, match="a race in _copy: program 1 writes an address that program 0 writes"):
        _copy[1, 2](torch.ones(8), torch.ones(8), 4, 3, 4, 4)


@pytest.mark.parametrize(("shift", "reader"), [(1, 1), (-1, 0)])
def test_reading_what_an_earlier_or_a_later_program_writes_is_caught(shift, reader):
    x = torch.ones(10)
    with pytest.raises(AssertionError, match=f"program {reader} reads an address that program {1 - reader} writes"):
        _copy[1, 2](x[1:], x[1 + shift :], 4, 4, 4, 4)


def test_work_in_place_and_masked_overlaps_are_no_race():
    x = torch.arange(7.0)
    _copy[1, 2](x, x, 3, 3, 3, 3)
    assert x.tolist() == list(range(7))


def test_masked_off_lanes_hold_nan(dtype):
    out = torch.zeros(4, dtype=dtype)
    _copy[1, 1](torch.ones(4, dtype=dtype), out, 0, 0, 3, 4)
    assert out.isnan().tolist() == [False, False, False, True]


def test_bfloat16_arithmetic_is_torchs():
    a, b, out = torch.randn(3, 16, 16).bfloat16()
    product = torch.empty(16, 16)
    _arithmetic[(1,)](a, b, out, product)
    assert torch.equal(out, torch.where(a < b, a * b + 0.5, -a))
    torch.testing.assert_close(product, a.float() @ b.float())


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float8_e4m3fn])
def test_rounding_carries_into_the_exponent_and_ties_go_to_even(narrow):
    step = torch.finfo(narrow).eps
    x, out = torch.tensor([2 - step / 4, 1 + step / 2, 1 + 3 * step / 2, -1.0]), torch.empty(4, dtype=narrow)
    _copy[1, 1](x, out, 0, 0, 4, 4)
    assert out.float().tolist() == [2, 1, 1 + 2 * step, -1]
