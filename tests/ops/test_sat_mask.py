from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.utils.checkpoint import checkpoint

import colofast
from colofast.nn import SATMask
from colofast.ops import sat_mask, sat_rates
from tests import checks


@pytest.fixture(params=["paper", "released"])
def rule(request):
    return request.param


@pytest.fixture(params=["triton", "torch"])
def backend(request):
    with colofast.backend(request.param), checks.poisoned():
        yield request.param


def plain_rates(x, rule, segment=8, p_max=0.3):
    """The formula, a segment at a time."""
    rates = x.new_zeros(*x.shape[:2], 1 if rule == "paper" else x.shape[2])
    spans = [slice(start, start + segment) for start in range(0, x.shape[1] - segment + 1, segment)]
    scores = [x[:, span].var(1, correction=0, keepdim=True) for span in spans]
    if rule == "paper":
        scores = [score.mean(2, keepdim=True) for score in scores]
    for span, score in zip(spans, scores, strict=True):
        largest = torch.stack(scores).amax(0) if rule == "paper" else score.max()
        rates[:, span] = torch.where(largest > 0, p_max * (1 - score / largest), 0)
    return rates


def make(shape, device, dtype=torch.float32):
    """No element is zero, and the spread differs from token to token."""
    x = torch.randn(shape) * torch.rand(*shape[:2], 1)
    return (x + 0.01 * x.sign()).to(device, dtype)


def check_rates(x, rule, **options):
    exact = plain_rates(x.double(), rule, **options)
    checks.assert_as_accurate(sat_rates(x, rule=rule, **options), plain_rates(x.float(), rule, **options), exact)


def seeded(x, **options):
    return sat_mask(x, generator=torch.Generator(x.device).manual_seed(3), **options)


def test_released_code(shared, device, backend):
    case = load_file(shared / "conformance/sat_released.safetensors", device=device.type)
    x, uniform = case["x"][:, 1:], case["uniform"].flatten(0, 1)
    keep = torch.ones_like(x, dtype=torch.bool)
    keep[:, : len(uniform)] = uniform > sat_rates(x, rule="released")[:, : len(uniform)]
    assert torch.equal(x * keep, case["output"][:, 1:])


def test_rates_match_the_formula(device, dtype, backend, rule):
    check_rates(make((2, 19, 768), device, dtype), rule)


@given(
    st.sampled_from(["paper", "released"]),
    st.tuples(st.integers(1, 3), st.integers(1, 14), st.integers(1, 40)),
    st.integers(1, 6),
    st.floats(0, 1),
)
def test_any_shape(device, rule, shape, segment, p_max):
    x = make(shape, device)
    for name in "triton", "torch":
        with colofast.backend(name), checks.poisoned():
            check_rates(x, rule, segment=segment, p_max=p_max)
            y = sat_mask(x, segment=segment, p_max=p_max, rule=rule)
        never_dropped = plain_rates(x, rule, segment, p_max) == 0
        assert ((y == x) | (y == 0) & ~never_dropped).all()


def test_the_largest_score_is_found_past_one_tile(device):
    with colofast.backend("triton"):
        for rule, shape in ("paper", (1, 1030, 1)), ("released", (70, 2, 1)):
            x = make(shape, device)
            x[-1, -1] = 9
            check_rates(x, rule, segment=2)


def test_large_mean_with_small_spread(device, backend, rule):
    check_rates(100 + 0.1 * make((2, 16, 40), device), rule)


def test_fp16_scores_do_not_overflow(device, backend, rule):
    check_rates(1e4 * make((2, 16, 40), device, torch.float16), rule)


def test_constant_tokens_are_kept(device, backend, rule):
    x = make((2, 1, 40), device).expand(2, 14, 40)
    assert not sat_rates(x, segment=7, rule=rule).any()
    assert torch.equal(sat_mask(x, segment=7, p_max=1.0, rule=rule), x)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_value_is_never_masked_away(device, backend, rule, value):
    x = make((2, 16, 8), device)
    x[0, 3, 2] = value
    spared = (0,) if rule == "paper" else (slice(None), slice(8))
    rates = sat_rates(x, p_max=1.0, rule=rule)
    assert rates.isfinite().all() and rates.any() and not rates[spared].any()
    torch.testing.assert_close(sat_mask(x, p_max=1.0, rule=rule)[spared], x[spared], rtol=0, atol=0, equal_nan=True)


def test_elements_drop_at_their_rates_and_independently(device, backend, rule):
    # Long segments with spreads 1 to 4 make many draws at each of four rates.
    wave = torch.tensor([1.0, -1.0]).repeat(128)
    if rule == "paper":
        x = torch.cat([wave * spread for spread in (1, 2, 3, 4)])[None, :, None].expand(4, -1, 2)
    else:
        x = torch.stack([wave * spread for spread in (1, 2, 3, 4)]).repeat(1, 2)[:, :, None].expand(-1, -1, 16)
    x = x.to(device)
    dropped = sat_mask(x, segment=256, p_max=0.8, rule=rule) == 0
    if rule == "paper":
        assert torch.equal(dropped[..., 0], dropped[..., 1])
        by_rate = dropped[..., 0].unflatten(1, (4, 256)).transpose(0, 1)  # (rate, clip, token)
    else:
        assert (dropped[:-1] >= dropped[1:]).all()  # clips share their draws, so a higher rate drops a superset
        by_rate = dropped  # (rate, token, channel)
    for spread, sample in enumerate(by_rate.float(), start=1):
        rate = 0.8 * (1 - spread**2 / 16)
        assert abs(sample.mean() - rate) <= 4 * (rate * (1 - rate) / sample.numel()) ** 0.5
    centred = by_rate[2].float() - by_rate[2].float().mean()
    shifts = [(1, 0), (1, 1), (2, 1), (4, 1), (8, 1)] + ([(256, 0)] if rule == "released" else [])
    for shift, dim in shifts:
        correlation = (centred * centred.roll(shift, dim)).mean() / centred.var()
        assert abs(correlation) < 6 / centred.numel() ** 0.5


def test_gradient_has_the_same_mask_and_none_through_the_rates(device, dtype, backend, rule):
    x = make((9 if rule == "released" else 2, 19, 24), device, dtype).requires_grad_()  # 9 clips: two programs
    y = sat_mask(x, p_max=0.9, rule=rule)
    kept = y != 0
    assert y.dtype == dtype and torch.equal(y, x * kept) and not kept.all() and kept[:, 16:].all()
    grad = make(x.shape, device, dtype).mT.contiguous().mT.requires_grad_()
    (dx,) = torch.autograd.grad(y, x, grad, create_graph=True)
    assert torch.equal(dx, grad * kept)
    assert torch.equal(torch.autograd.grad(dx.sum(), grad)[0], kept.to(dtype))
    assert not sat_rates(x, rule=rule).requires_grad


def test_backward_saves_no_mask(device):
    saved = []
    with colofast.backend("triton"), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        sat_mask(make((2, 32, 24), device).requires_grad_())
    assert sorted(x.numel() for x in saved) == [1, 2 * 4]  # the seed, and a score for each segment


def test_follows_the_seed_and_the_generator(device, backend, rule):
    mask = partial(sat_mask, make((2, 48, 8), device), p_max=1.0, rule=rule)
    torch.manual_seed(1)
    first, second = mask(), mask()
    torch.manual_seed(1)
    for home in {device, torch.device("cpu")}:
        same, again, other = (mask(generator=torch.Generator(home).manual_seed(seed)) for seed in (5, 5, 6))
        assert torch.equal(same, again) and not torch.equal(same, other)
    assert torch.equal(mask(), first)  # so those generators left the global one alone
    assert not torch.equal(first, second)


@pytest.mark.parametrize("reentrant", [False, True])
def test_repeats_under_checkpointing(device, backend, rule, reentrant):
    x = make((2, 24, 8), device).requires_grad_()
    y = checkpoint(partial(sat_mask, p_max=1.0, rule=rule), x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, (y != 0).float()) and not x.grad.all()


def test_clips_are_independent_by_the_papers_rule(device, backend):
    x = make((2, 24, 8), device)
    x[0] *= 50
    torch.testing.assert_close(sat_rates(x)[1:], sat_rates(x[1:]))


@pytest.mark.parametrize("dim", range(3))
def test_strides_past_int32(device, rule, dim):
    x = make((3, 9, 8), device, torch.float16)
    with colofast.backend("triton"):
        far, near = (seeded(y, segment=4, p_max=1.0, rule=rule) for y in (checks.spread_past_int32(x, dim), x))
    assert torch.equal(far, near)


@pytest.mark.parametrize("shape", [(0, 16, 8), (2, 0, 8), (2, 7, 8)], ids=str)
def test_nothing_to_drop(device, backend, rule, shape):
    x = make(shape, device).requires_grad_()
    y = sat_mask(x, p_max=1.0, rule=rule)
    assert torch.equal(y, x) and torch.autograd.grad(y.sum(), x)[0].all()
    assert torch.equal(sat_rates(x, rule=rule), x.new_zeros(*shape[:2], 1 if rule == "paper" else 8))


def test_backward_habits(device, rule):
    checks.check_backward_habits(partial(sat_mask, p_max=0.9, rule=rule), [make((2, 16, 8), device)])


def test_compiles(device, rule):
    x = make((1, 4, 8), device)
    x[:, 1], x[:, 2], x[:, 3] = x[:, 0], 1, -1  # rates of 1 and 0, since compiled code draws other numbers
    checks.check_compiles(lambda x: sat_mask(x, segment=2, p_max=1.0, rule=rule), [x])
    with colofast.backend("triton"):
        compiled = torch.compile(sat_rates, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(x, segment=2, rule=rule), sat_rates(x, segment=2, rule=rule))


def test_module_masks_only_in_training(rule):
    x, layer = make((2, 32, 8), "cpu"), SATMask(segment=4, p_max=0.9, rule=rule)
    assert torch.equal(layer(x, torch.Generator().manual_seed(3)), seeded(x, segment=4, p_max=0.9, rule=rule))
    assert layer.eval()(x) is x and not layer.state_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segment": 0}, "segment must be .* got 0"),
        ({"segment": 2.5}, "segment must be .* got 2.5"),
        ({"p_max": 1.5}, "p_max must be .* got 1.5"),
        ({"p_max": torch.nan}, "p_max must be .* got nan"),
        ({"rule": "code"}, "'paper' or 'released', and got 'code'"),
    ],
)
def test_bad_settings(options, message):
    for call in partial(sat_mask, torch.ones(1, 8, 4)), partial(sat_rates, torch.ones(1, 8, 4)), SATMask:
        with pytest.raises(ValueError, match=message):
            call(**options)


def test_bad_input():
    for x in torch.ones(8, 4), torch.ones(1, 8, 4, dtype=torch.int64):
        with pytest.raises(ValueError, match=r"floating point and shaped \(B, L, C\)"):
            sat_mask(x)
    with colofast.backend("triton"), pytest.raises(ValueError, match="segments up to 256, not 300"):
        sat_mask(torch.ones(1, 600, 4), segment=300)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 1023, 768), (70000, 16, 16)], ids=["real", "past_the_grid_limit"])
def test_real_sizes(device, dtype, rule, shape):
    x = make(shape, device, dtype)
    check_rates(x, rule)
    if shape[1] > 16:  # enough draws by either rule
        assert abs((sat_mask(x, rule=rule) == 0).float().mean() - sat_rates(x, rule=rule).mean()) < 0.015


@pytest.mark.gpu
def test_activations_past_int32(device, rule):
    x = torch.ones(2**9 + 1, 4096, 1024, device=device, dtype=torch.float16)
    x[:, 1::2] = -1
    x[-1, -8:] = 1  # the one constant segment, which is the one dropped
    y = sat_mask(x, p_max=1.0, rule=rule)
    assert not y[-1, -8:].any() and torch.equal(y[-1, :-8], x[-1, :-8]) and torch.equal(y[0], x[0])


@pytest.mark.gpu
def test_each_graph_replay_draws_a_new_mask(device, rule):
    x = make((4, 256, 768), device, torch.bfloat16).requires_grad_()

    def step():
        y = sat_mask(x, rule=rule)
        return y.detach(), *torch.autograd.grad(y, x, torch.ones_like(y))

    stream, graph, masks = torch.cuda.Stream(), torch.cuda.CUDAGraph(), []
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        y, dx = step()
    for seed in 1, 2, 1:
        torch.manual_seed(seed)
        graph.replay()
        graph.replay()
        assert torch.equal(y != 0, dx != 0)
        masks.append(y != 0)
    graph.replay()
    assert torch.equal(masks[0], masks[2]) and not torch.equal(masks[0], masks[1]) and not torch.equal(masks[2], y != 0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_second_gpu(rule):
    x = make((2, 16, 40), "cuda:1")
    with torch.cuda.device(0):
        check_rates(x, rule)
        assert torch.equal(seeded(x, rule=rule).cpu(), seeded(x.to("cuda:0"), rule=rule).cpu())
