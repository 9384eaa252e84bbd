import sys
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import colofast
from colofast import ops
from colofast.ops import attention_kernels, attention_libraries
from tests import checks

# One shape for each op and kernel: (op, q's shape).
ONE_TILE = (ops.timestream_attention, (2, 5, 2, 3, 32))
TILED = (ops.value_embed_attention, (2, 70, 2, 32))
both_kernels = pytest.mark.parametrize(("op", "shape"), [ONE_TILE, TILED], ids=["one_tile", "tiled"])


def formula(q, k, v, embed=None, lam=None):
    """Attention along axis 1, written out."""
    if embed is not None:
        v = v + (embed if lam is None else lam * embed)
    q, k, v = (x.movedim(1, -2) for x in (q, k, v))
    return (torch.softmax(q @ k.mT * q.shape[-1] ** -0.5, -1) @ v).movedim(-2, 1)


def make(shape, device, dtype=torch.float32, scale=1):
    """q, k and v as slices of one packed tensor, then embed and lam."""
    qkv = (scale * torch.randn(*shape[:-2], 3, *shape[-2:])).to(device, dtype)
    return [*qkv.unbind(-3), torch.randn(shape).to(device, dtype), torch.randn(shape[-2:]).to(device, dtype)]


@both_kernels
@pytest.mark.parametrize("count", [3, 4, 5], ids=["plain", "embed", "embed_lam"])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_matches_the_formula(device, op, shape, count, backend):
    checks.check_against_reference(op, make(shape, device)[:count], backend, formula)


@pytest.mark.parametrize(("frames", "dim"), [(8, 64), (16, 64), (16, 72), (17, 40), (64, 128), (100, 72)])
def test_timestream(device, dtype, frames, dim):
    checks.check_against_reference(ops.timestream_attention, make((1, frames, 2, 3, dim), device, dtype))


@pytest.mark.parametrize(("tokens", "dim"), [(64, 72), (128, 64), (131, 120), (256, 8)])
def test_value_embed(device, dtype, tokens, dim):
    checks.check_against_reference(ops.value_embed_attention, make((1, tokens, 2, dim), device, dtype))


@given(st.integers(1, 80), st.integers(1, 2), st.integers(1, 3), st.integers(1, 16))
def test_any_shape(device, frames, patches, heads, eighths):
    inputs = make((1, frames, patches, heads, 8 * eighths), device, torch.float16)
    checks.check_against_reference(ops.timestream_attention, inputs)


@pytest.mark.parametrize(
    ("op", "shape"), [(ops.timestream_attention_packed, ONE_TILE[1]), (ops.value_embed_attention_packed, TILED[1])]
)
def test_packed(device, op, shape):
    q, k, v, *rest = make(shape, device)
    inputs = [torch.stack([q, k, v], -3), *rest]
    checks.check_against_reference(op, inputs, plain=lambda qkv, *rest: formula(*qkv.unbind(-3), *rest))
    checks.check_compiles(op, inputs)


@pytest.mark.parametrize("lam_shape", [(), (3, 1), (32,)])
def test_lam_broadcasts(device, lam_shape):
    inputs = [*make(ONE_TILE[1], device)[:4], torch.randn(lam_shape).to(device)]
    checks.check_against_reference(ops.timestream_attention, inputs, plain=formula)


@both_kernels
@pytest.mark.parametrize("scale", [3, 30])
def test_large_logits(device, op, shape, scale):
    checks.check_against_reference(op, make(shape, device, torch.float16, scale))


@both_kernels
def test_very_negative_logits_beside_padding(device, op, shape):
    q, k, *rest = make(shape, device, torch.float16)
    checks.check_against_reference(op, [q + 6, k - 6, *rest], plain=formula)


def test_one_frame(device, dtype):
    checks.check_against_reference(ops.timestream_attention, make((2, 1, 2, 2, 32), device, dtype, 30), plain=formula)


@both_kernels
def test_awkward_strides(device, op, shape):
    q, k, v, embed, lam = make(shape, device)
    heads_first = q.transpose(1, -2).contiguous().transpose(1, -2)
    channels_apart = k.mT.contiguous().mT
    misaligned = torch.nn.functional.pad(v, (1, 2))[..., 1:-2]
    checks.check_against_reference(op, [heads_first, channels_apart, misaligned, embed[:1].expand(shape), lam])


@both_kernels
@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_past_int32(device, op, shape, axis):
    q, k, *rest = make((3, *shape[1:]), device, torch.float16)
    with colofast.backend("triton"):
        far = checks.outputs_and_gradients(op, [q, checks.spread_past_int32(k, axis), *rest])
        torch.testing.assert_close(far, checks.outputs_and_gradients(op, [q, k, *rest]))


@both_kernels
@pytest.mark.parametrize("axis", [0, 1])
def test_empty(device, op, shape, axis):
    checks.check_against_reference(op, make((*shape[:axis], 0, *shape[axis + 1 :]), device))


@both_kernels
def test_clips_are_independent(device, op, shape):
    *tensors, lam = make(shape, device)
    tensors[2][0] = torch.nan
    with colofast.backend("triton"):
        torch.testing.assert_close(op(*tensors, lam)[1:], op(*[x[1:] for x in tensors], lam), rtol=0, atol=0)


@both_kernels
def test_backward_habits(device, op, shape):
    checks.check_backward_habits(op, make(shape, device))


def test_compiles_unpacked(device):
    checks.check_compiles(ops.timestream_attention, make((1, 5, 2, 2, 32), device)[:3])


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_autocast(device, backend):
    inputs = checks.leaves(make(ONE_TILE[1], device))
    with colofast.backend(backend), torch.autocast(device.type, torch.float16):
        out = ops.timestream_attention(*inputs)
    assert out.dtype == torch.float16
    assert checks.relative_error(out, formula(*inputs)) < 2e-3
    assert all(grad.dtype == torch.float32 for grad in torch.autograd.grad(out.sum(), inputs))


def test_packed_inputs_are_not_copied(device):
    with colofast.backend("triton"), torch.profiler.profile() as profile:
        inputs = checks.leaves([torch.randn(1, 16, 2, 3, 2, 72, device=device)])
        out = ops.timestream_attention_packed(*inputs)
        torch.autograd.grad(out, inputs, out)
    called = {event.name for event in profile.events()}
    assert "colofast::attention_backward" in called
    assert not called & {"aten::clone", "aten::cat", "aten::stack"}


@pytest.mark.parametrize("dim", [64, 72])
def test_add_embedding(device, dtype, dim):
    inputs = make((2, 37, 2, 3, dim), device, dtype)[2:]
    checks.check_against_reference(attention_kernels.add_embedding, inputs, plain=lambda v, embed, lam: v + lam * embed)


def test_add_embedding_compiles(device):
    checks.check_compiles(attention_kernels.add_embedding, make((1, 5, 1, 2, 16), device)[2:])


def test_reference_past_the_grid_limit(device):
    inputs = make((1, 2, 65536 + 3, 1, 8), device)
    with colofast.backend("torch"):
        torch.testing.assert_close(ops.timestream_attention(*inputs), formula(*inputs))


def test_auto_takes_the_reference_where_triton_cannot_serve(device):
    inputs = make((1, 4, 2, 2, 12), device)
    torch.testing.assert_close(ops.timestream_attention(*inputs), formula(*inputs))
    with colofast.backend("triton"), pytest.raises(ValueError, match="multiples of 8 up to 128, not 12"):
        ops.timestream_attention(*inputs)


def test_a_back_end_that_the_op_lacks_leaves_it_on_auto():
    inputs = make(ONE_TILE[1], "cpu")
    with colofast.backend("native"):
        torch.testing.assert_close(ops.timestream_attention(*inputs), formula(*inputs))


def test_bad_input():
    q, k, v, embed, lam = make(ONE_TILE[1], "cpu")
    for arguments, message in [
        ((q[0], k[0], v[0]), r"\(batch, frames, patches, heads, dim\), and got torch.float32 \(5, 2, 3, 32\)"),
        ((q, k[:, :2], v), "q and k must have the same shape"),
        ((q, k, v.half()), "q and v must have the same dtype"),
        ((q, k, v, embed.to("meta")), "q and embed must have the same device"),
        ((q, k, v, None, lam), "give embed too"),
        ((q, k, v, embed, lam.T), r"broadcasts to \(heads, dim\) = \(3, 32\), not \(32, 3\)"),
        ((q, k, v, embed, 0.5), "not float"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.timestream_attention(*arguments)
    with pytest.raises(ValueError, match="unknown back end 'cuda'; choose from auto, triton"), colofast.backend("cuda"):
        pass


def test_xformers_with_no_attention_in_it_is_refused(monkeypatch):
    for name in "xformers", "xformers.ops":
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    with colofast.backend("xformers"), pytest.raises(ValueError, match="its attention does not import"):
        ops.value_embed_attention(*make(TILED[1], "cpu"))


@pytest.mark.parametrize(
    ("library", "module", "function"),
    [("flash-attn", "flash_attn", "flash_attn_func"), ("xformers", "xformers.ops", "memory_efficient_attention")],
)
def test_adapters_give_libraries_the_layout_that_they_document(monkeypatch, library, module, function):
    shapes = []

    def stand_in(q, k, v):
        shapes.append(q.shape)
        return formula(q, k, v)

    monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(**{function: stand_in}))
    inputs = make(ONE_TILE[1], "cpu")
    with colofast.backend(library):
        with pytest.raises(ValueError, match="needs CUDA tensors"):
            ops.timestream_attention(*inputs)
        monkeypatch.setattr(attention_libraries, "obstacle", lambda name, q: None)
        torch.testing.assert_close(ops.timestream_attention(*inputs), formula(*inputs))
    assert shapes == [(2, 5, 3, 32)] * 2  # (sequences, length, heads, dim), a clip at a time on a CPU


@pytest.mark.gpu
@both_kernels
@pytest.mark.parametrize("library", attention_libraries.LIBRARIES)
def test_real_libraries(device, op, shape, library):
    if reason := attention_libraries.import_obstacle(library):
        pytest.skip(f"{library}: {reason}")
    checks.check_against_reference(op, make(shape, device, torch.float16), library)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize(
    ("op", "shape"),
    [
        (ops.timestream_attention, (1, 16, 1200, 16, 72)),
        (ops.timestream_attention, (1, 16, 66000, 1, 32)),
        (ops.timestream_attention, (1, 256, 7, 4, 128)),
        (ops.value_embed_attention, (4, 1280, 16, 64)),
        (ops.value_embed_attention, (2, 1200, 16, 72)),
    ],
)
def test_real_sizes(device, op, shape, backend):
    checks.check_against_reference(op, make(shape, device, torch.bfloat16), backend)


@pytest.mark.gpu
@both_kernels
def test_graph_replay(device, op, shape):
    checks.check_graph_replay(op, make(shape, device, torch.float16))


@pytest.mark.gpu
@both_kernels
def test_follows_the_matmul_precision_setting(device, monkeypatch, op, shape):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    inputs = make(shape, device)
    with colofast.backend("triton"):
        assert 1e-5 < checks.relative_error(op(*inputs), formula(*[x.double() for x in inputs])) < 5e-3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@both_kernels
def test_second_gpu(op, shape):
    checks.check_second_gpu(op, make(shape, "cpu"))
