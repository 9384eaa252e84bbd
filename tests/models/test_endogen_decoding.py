import copy
import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file

import colofast
from colofast.models.endogen import decoding as endogen_decoding
from colofast.models.endogen.decoding import Decoder, empty_cache
from colofast.models.endogen.model import EndoGen
from colofast.ops.sample_tokens import TokenSampling
from tests import checks
from tests.decoding import ROUTES, on_kernels, random_gpt

LABELS = torch.tensor([2, 0])
GPT_B = {"depth": 12, "width": 768, "heads": 12, "vocab_size": 16384, "grid_size": 32}


def seeded(*seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


@torch.no_grad()
def cached_logits(model, tokens, labels):
    """What `model(tokens, labels)` gives, one position at a time."""
    decoder = Decoder(model, TokenSampling(), empty_cache(model, len(tokens)).fill_(torch.nan), torch.empty(0))
    inputs = [model.cls_embedding(labels[:, None].to(tokens)), *map(model.tok_embeddings, tokens.unbind(1))]
    return torch.stack([decoder.logits(x, position) for position, x in enumerate(inputs)], 1)


@torch.no_grad()
def check_greedy(model, tokens, labels, scale=1.0):
    """Each token is the best by a full forward pass over those before it."""
    null, conditional = model(tokens[:, :-1]), model(tokens[:, :-1], labels)
    assert torch.equal(tokens, (null + scale * (conditional - null)).argmax(2))


@pytest.mark.parametrize("route", [None, *ROUTES])
def test_cached_decoding_equals_a_full_forward_pass(device, dtype, route):
    model, tokens = random_gpt(device, grid_size=2).to(dtype), torch.randint(50, (2, 3), device=device)
    with on_kernels(route) if route else colofast.backend("torch"):
        ours = cached_logits(model, tokens, LABELS)
    with colofast.backend("torch"), torch.no_grad():
        plain, exact = model(tokens, LABELS), model.double()(tokens, LABELS)
    checks.assert_as_accurate(ours.to(dtype), plain.to(dtype), exact)


@pytest.mark.parametrize(("name", "scale"), [("greedy", 1.0), ("greedy_guidance3", 3.0)])
@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.slow)])
def test_the_released_code_decodes_the_same_tokens(shared, device, backend, name, scale):
    case = load_file(shared / "conformance/endogen_gpt.safetensors")
    model = EndoGen.from_checkpoint(shared / "conformance/endogen_gpt.pt", grid_size=8).to(device)
    with colofast.backend(backend):
        assert torch.equal(model.generate(case["labels"], scale, temperature=0).cpu(), case[name])


def test_the_kernels_give_the_released_logits_into_the_second_row(shared, device):
    case = load_file(shared / "conformance/endogen_gpt.safetensors")
    model = EndoGen.from_checkpoint(shared / "conformance/endogen_gpt.pt", grid_size=8).to(device)
    with on_kernels(decode_attention={"SPLITS": 2}):
        logits = cached_logits(model, case["tokens"][:1, :10].to(device), case["labels"][:1])
    assert checks.relative_error(logits, case["logits"][:1, :11]) < 1e-4


def test_the_kernels_generate_what_the_reference_does(device):
    model, tokens = random_gpt(device, depth=1), []
    for backend in "triton", "torch":
        with colofast.backend(backend):
            tokens.append(model.generate(LABELS[:1], 2.0, top_k=20, generator=seeded(1)))
    assert torch.equal(*tokens)


@pytest.mark.parametrize("attributes", [{}, {"finding": ("a", "b", "c"), "light": ("white", "narrow")}])
def test_guidance_with_any_number_of_attributes(attributes):
    model, labels = random_gpt(attributes=attributes, grid_size=5), torch.tensor([[2, 1], [0, 2]])[:, : len(attributes)]
    check_greedy(model, model.generate(labels, 4.0, temperature=0), labels, 4.0)


def test_a_clip_with_its_own_generator_ignores_the_rest_of_the_batch(device):
    model = random_gpt(device, grid_size=6, vocab_size=3000)
    together = model.generate(torch.tensor([1, 2, 2]), 2.0, generator=seeded(5, 6, 7))
    assert torch.equal(together[2:], model.generate(torch.tensor([2]), 2.0, generator=seeded(7)))
    assert torch.equal(together[1:2], model.generate(torch.tensor([2]), 2.0, generator=seeded(6)[0]))
    assert (together[1] != together[2]).float().mean() > 0.9


def test_clips_and_positions_that_share_a_generator_draw_apart():
    model = random_gpt(grid_size=6, vocab_size=3000)
    model.output.weight.data.zero_()
    assert len(model.generate(torch.tensor([1, 1]), generator=seeded(0)[0]).unique()) > 65


def test_training_mode_and_autocast_change_nothing(device):
    model = random_gpt(device)
    expected = model.generate(LABELS, generator=seeded(1, 2))
    with torch.autocast(device.type):
        assert torch.equal(model.train().generate(LABELS, generator=seeded(1, 2)), expected)


def test_adapters_and_hooks_take_effect(graph_device):
    peft = pytest.importorskip("peft")
    model = random_gpt(graph_device)
    seen = [model.generate(LABELS, temperature=0)]
    with model.output.register_forward_hook(lambda module, inputs, logits: logits.flip(-1)):
        seen.append(model.generate(LABELS, temperature=0))
        check_greedy(model, seen[-1], LABELS)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["wqkv", "wo"], init_lora_weights=False), model)
    seen.append(model.generate(LABELS, temperature=0))
    check_greedy(model, seen[-1], LABELS)
    assert len(torch.stack(seen).unique(dim=0)) == 3


def test_one_graph_serves_every_position_label_and_seed_and_is_never_stale(graph_device, monkeypatch):
    model = random_gpt(graph_device, grid_size=6)

    def check(expected_captures, labels=LABELS, **settings):
        seeds = torch.randint(1000, (len(labels),)).tolist()
        tokens = model.generate(labels, generator=seeded(*seeds), **settings)
        assert endogen_decoding._idle[model].graphs.captures == expected_captures
        with monkeypatch.context() as patch:
            patch.setattr(endogen_decoding.GraphCache, "bind", lambda self, module: module)
            assert torch.equal(tokens, copy.deepcopy(model).generate(labels, generator=seeded(*seeds), **settings))
        return tokens

    with torch.inference_mode():
        first = check(1)
    kept = first.clone()
    check(1, LABELS.flip(0))
    model.layers[0].feed_forward.w2.weight.data.neg_()
    check(1)
    model.output.weight.data = torch.randn_like(model.output.weight)
    check(2)
    for settings in {"top_k": 3}, {"top_k": 3, "temperature": 9}, {"top_k": 0, "top_p": 0.5}:
        check(2, **settings)
    check(3, temperature=0)
    for scale in 2, 5:  # twice the rows, in a new cache
        check(1, guidance_scale=scale)
    check(2, torch.tensor([1, 0, 2, 1]))
    assert torch.equal(first, kept)


def test_the_kernels_replay_from_a_graph(graph_device, monkeypatch):
    monkeypatch.setattr(endogen_decoding, "LONGEST_RUN", 2)
    model = random_gpt(graph_device, depth=1, grid_size=2)
    with on_kernels():
        tokens = model.generate(LABELS[:1], temperature=0)
    assert endogen_decoding._idle[model].graphs.captures == 1
    check_greedy(model, tokens, LABELS[:1])


def test_progress_counts_up_and_may_itself_generate_or_stop(graph_device):
    model, counts = random_gpt(graph_device, grid_size=8, depth=1), []
    expected = model.generate(LABELS, temperature=0, progress=counts.append)
    assert counts == [16, 32, 48, 64]

    def generate_others(done):
        if done == 16:
            model.generate(LABELS.flip(0), temperature=0)

    assert torch.equal(model.generate(LABELS, temperature=0, progress=generate_others), expected)
    with pytest.raises(ZeroDivisionError):
        model.generate(LABELS.flip(0), temperature=0, progress=lambda done: 1 / 0)
    assert torch.equal(model.generate(LABELS, temperature=0), expected)


@pytest.mark.parametrize("event", ["request", "cast", "deletion"])
def test_the_cache_is_freed(graph_device, event):
    model = random_gpt(graph_device, depth=1, grid_size=2)
    model.generate(LABELS)
    cache = weakref.ref(endogen_decoding._idle[model.to(graph_device)].cache)
    if event == "deletion":
        del model
    else:
        (model.release_cache if event == "request" else model.half)()
    gc.collect()
    assert cache() is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": torch.tensor([4])}, "from 0 to 3, and got 4"),
        ({"labels": torch.tensor([0.5])}, "must be integers"),
        ({"labels": "polyp"}, "a tensor of indices.*'polyp'"),
        ({"labels": LABELS, "generator": seeded(1)}, "1 generators for 2 clips"),
        ({"labels": LABELS, "top_p": 2}, "top_p must be between 0 and 1"),
    ],
)
def test_bad_input_is_refused_before_any_step(arguments, message, monkeypatch):
    monkeypatch.delattr(Decoder, "logits")
    with pytest.raises(ValueError, match=message):
        random_gpt().generate(**arguments)


def test_overflow_is_reported_and_spoils_no_later_call(graph_device):
    model = random_gpt(graph_device).half()
    weight = model.layers[0].feed_forward.w2.weight.data.mul_(2**17)
    with pytest.raises(ValueError, match=r"not finite in torch\.float16"):
        model.generate(LABELS)
    weight.normal_(0, 0.05)
    assert model.generate(LABELS).shape == (2, 9)


def test_no_clips():
    assert random_gpt().generate(LABELS[:0]).shape == (0, 9)


@pytest.mark.gpu
@pytest.mark.parametrize("clips", [1, 2, 64, 130])
def test_gpt_b_decodes_near_best_tokens_and_the_same_on_every_replay(device, clips):
    model, labels = random_gpt(device, **GPT_B).bfloat16(), torch.randint(3, (clips,))
    tokens = model.generate(labels, temperature=0)
    assert torch.equal(tokens, model.generate(labels, temperature=0))
    with torch.no_grad():
        logits = model.float()(tokens[-2:, :-1], labels[-2:])
    assert (logits.amax(2) - logits.gather(2, tokens[-2:, :, None])[..., 0]).max() < 0.25  # the logits' spread is 1


@pytest.mark.gpu
@pytest.mark.parametrize("clips", [1, 16])
def test_overlapped_launches_change_no_token(device, clips):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("programmatic dependent launch needs sm_90")
    model, tokens = random_gpt(device, **GPT_B).bfloat16(), []
    for overlap in 0, 1, 1:
        model.release_cache()
        with on_kernels(dependent_launch={"taken": overlap}):
            tokens.append(model.generate(torch.zeros(clips, dtype=torch.long), generator=seeded(0)[0]))
    assert all(torch.equal(tokens[0], other) for other in tokens[1:])
