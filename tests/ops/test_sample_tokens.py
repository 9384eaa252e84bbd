import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

import colofast
from colofast.ops.sample_tokens import TokenSampling, noise_size, race_noise_, sample_tokens
from tests import checks

# The five at 0.5 tie for places 4 to 8. Both zeros are there, and a token that is ruled out.
LOGITS = [0.5, 2.0, -1.0, 0.5, 0.0, 1.2, 0.5, -0.0, -math.inf, 0.5, 1.2, -2.0, 0.5, -0.3, 0.2, -4.0, 0.1, -0.5, 0.3]
SETTINGS = {
    "everything": TokenSampling(top_k=0),
    "ties at top_k": TokenSampling(top_k=5, temperature=0.7),
    "both zeros at top_k": TokenSampling(top_k=12, temperature=2),
    "ties at top_p": TokenSampling(top_p=0.62),
    "all": TokenSampling(guidance_scale=2, top_k=10, top_p=0.8, temperature=1.5),
}


def exact_distribution(scores, sampling):
    """By sorting, in double precision."""
    cut = sorted(scores, reverse=True)[min(sampling.top_k or len(scores), len(scores)) - 1]
    weights = [math.exp((score - max(scores)) / sampling.temperature) * (score >= cut) for score in scores]
    kept, before, limit = [0.0] * len(scores), 0.0, sampling.top_p * sum(weights)
    for token in sorted(range(len(scores)), key=lambda token: -scores[token]):
        kept[token] = weights[token] * (before <= limit or sampling.top_p == 1)
        before += weights[token]
    return torch.tensor(kept, dtype=torch.float64) / sum(kept)


def draw(backend, logits, noise, sampling, held=None):
    """The null logits are zero, so guidance multiplies."""
    null = None if sampling.guidance_scale == 1 else torch.zeros_like(logits)
    with colofast.backend(backend):
        return sample_tokens(logits, noise, sampling, null, held).cpu()


def random_noise(clips, vocab, device):
    return race_noise_(torch.rand(clips, noise_size(vocab))).to(device)


def check_chi_squared(backend, sampling, draws, device):
    logits = torch.tensor(LOGITS, device=device).expand(draws, -1)
    counts = draw(backend, logits, random_noise(draws, len(LOGITS), device), sampling).bincount(minlength=len(LOGITS))
    expected = draws * exact_distribution([sampling.guidance_scale * logit for logit in LOGITS], sampling)
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize("name", SETTINGS)
def test_the_reference_draws_from_the_exact_distribution(name):
    check_chi_squared("torch", SETTINGS[name], 100_000, "cpu")


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize(
    "draws", [pytest.param(500_000, marks=pytest.mark.gpu), pytest.param(250, marks=pytest.mark.slow)]
)
def test_the_kernel_draws_from_the_exact_distribution(device, name, draws):
    check_chi_squared("triton", SETTINGS[name], draws, device)


@pytest.mark.parametrize("name", SETTINGS)
def test_the_kernel_keeps_exactly_the_tokens_that_a_sort_keeps(device, name):
    # Clip n's noise makes token n win unless it has been cut. The table is 4 rows of 8.
    sampling, tokens = SETTINGS[name], torch.arange(len(LOGITS))
    noise = torch.ones(len(LOGITS), 12)
    noise[tokens, tokens // 8] = noise[tokens, 4 + tokens % 8] = 1e9
    drawn = draw("triton", torch.tensor(LOGITS, device=device).expand(len(LOGITS), -1), noise.to(device), sampling)
    exact = exact_distribution([sampling.guidance_scale * logit for logit in LOGITS], sampling)
    assert torch.equal(drawn == tokens, exact > 0)


@given(
    st.sampled_from([1, 2, 37, 512]),
    st.integers(0, 40),
    st.sampled_from([0.0, 0.3, 0.9, 1.0]),
    st.sampled_from([0, 1e-45, 0.5, 1, 3, math.inf]),
    st.sampled_from([1, 3]),
    st.booleans(),
)
def test_the_kernel_draws_what_the_reference_draws(device, vocab, top_k, top_p, temperature, guidance, tied):
    logits = 2 * torch.randn(3, vocab, device=device)
    inputs = logits.round() if tied else logits, random_noise(3, vocab, device)
    sampling = TokenSampling(guidance, top_k, top_p, temperature)
    expected = draw("torch", *inputs, sampling)
    assert torch.equal(draw("triton", *inputs, sampling), expected)
    held = torch.tensor(sampling.numbers(vocab), device=device)
    stale = TokenSampling(guidance**2, 1, 0.1, 0 if sampling.greedy else 7)
    for backend in "triton", "torch":
        assert torch.equal(draw(backend, *inputs, stale, held), expected)


@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_the_released_vocabulary(device, dtype, top_p):
    logits, null = torch.randn(2, 2, 16384).to(device, dtype)
    arguments = logits, random_noise(4, 16384, device)[::2], TokenSampling(2.5, top_p=top_p), null
    with colofast.backend("triton"):
        ours = sample_tokens(*arguments)
    with colofast.backend("torch"):
        assert torch.equal(ours, sample_tokens(*arguments))


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_top_k_tells_neighbouring_floats_apart(device, backend):
    logits = torch.tensor([[1.0, 1.0 + 2**-23, -1e30, 1e-38]], device=device)
    favours_the_first = torch.tensor([[1e6, 1.0, 1e6, 1.0]], device=device)
    assert [draw(backend, logits, favours_the_first, TokenSampling(top_k=k)).item() for k in (1, 2)] == [1, 0]


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_ends_of_the_uniform_range_draw_a_kept_token(device, backend):
    noise = race_noise_(torch.tensor([[0.0], [1 - 2**-24]]).repeat(1, 12)).to(device)
    logits = torch.arange(19.0, device=device).expand(2, -1)
    assert draw(backend, logits, noise, TokenSampling(top_k=1)).tolist() == [18, 18]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_tokens_are_in_range_whatever_the_logits(device, backend, temperature):
    logits = torch.randn(4, 19, device=device)
    logits[0], logits[1], logits[2, 5], logits[3, 18] = math.nan, -math.inf, math.inf, math.nan
    tokens = draw(backend, logits, random_noise(4, 19, device), TokenSampling(1, 3, 0.5, temperature))
    assert ((tokens >= 0) & (tokens < 19)).all()


def test_an_empty_batch_and_opcheck(device):
    assert draw("triton", torch.empty(0, 19, device=device), random_noise(0, 19, device), TokenSampling()).shape == (0,)
    with checks.RecordCustomOps() as recorded:
        draw("triton", torch.randn(1, 19, device=device), random_noise(1, 19, device), TokenSampling())
    torch.library.opcheck(*recorded.calls[0], test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("top_k", -1),
        ("top_k", 2.5),
        ("top_p", 1.1),
        ("top_p", math.nan),
        ("temperature", -1),
        ("temperature", "1"),
        ("guidance_scale", math.inf),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*, not {value!r}"):
        TokenSampling(**{name: value})


def test_bad_tensors_are_named(device):
    logits = torch.randn(2, 19)
    with pytest.raises(ValueError, match=r"shaped \(2, 12\), and got torch.float32 \(2, 19\)"):
        sample_tokens(logits, logits, TokenSampling())
    with pytest.raises(ValueError, match="needs the null logits"):
        sample_tokens(logits, None, TokenSampling(guidance_scale=2, temperature=0))
    with pytest.raises(ValueError, match=r"held must be float32 and shaped \(4,\)"):
        sample_tokens(logits, None, TokenSampling(temperature=0), held=torch.ones(3))
    with pytest.raises(ValueError, match="up to 16384, not 16385"):
        draw("triton", torch.randn(1, 16385, device=device), None, TokenSampling(temperature=0))
