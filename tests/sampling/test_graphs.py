import copy

import torch
from torch.nn.modules.module import register_module_forward_hook

import colofast
from colofast.sampling import GraphCache
from colofast.sampling.graphs import _fingerprint
from tests.models.subjects import random_inputs, random_model


def test_fingerprint_follows_where_weights_are_and_not_their_values():
    model = random_model()
    before = _fingerprint(model)
    model.load_state_dict(random_model().state_dict())
    assert _fingerprint(model) == before
    model.head.weight.data = model.head.weight.data.clone()
    assert _fingerprint(model) != before


def test_hooks_and_foreign_layers_are_not_captured():
    class Adapter(torch.nn.Linear):
        pass

    model = random_model()
    with model.blocks[1].register_forward_hook(print):
        assert _fingerprint(model) is None
    assert _fingerprint(model) is not None
    model.blocks[0].attn.proj = Adapter(32, 32)
    assert _fingerprint(model) is None


@torch.no_grad()
def test_a_global_hook_runs_though_a_graph_was_captured_before_it(graph_device):
    model, cache, inputs = random_model().to(graph_device), GraphCache(), random_inputs(graph_device)
    plain = cache.bind(model)(*inputs)
    with register_module_forward_hook(lambda module, args, output: -output if module is model else None):
        for _ in range(2):
            torch.testing.assert_close(cache.bind(model)(*inputs), -plain)
    torch.testing.assert_close(cache.bind(model)(*inputs), plain)


@torch.no_grad()
def test_older_graphs_go_when_a_new_one_has_no_room(graph_device, monkeypatch):
    model, cache = random_model().to(graph_device), GraphCache()
    capture = cache._capture

    def capture_only_one(*arguments):
        if len(cache):
            raise torch.OutOfMemoryError
        return capture(*arguments)

    monkeypatch.setattr(cache, "_capture", capture_only_one)
    for batch in 1, 2:
        inputs = random_inputs(graph_device, batch)
        torch.testing.assert_close(cache.bind(model)(*inputs), model(*inputs))
    assert (len(cache), cache.captures) == (1, 2)


def test_on_a_cpu_the_module_runs_itself():
    model = random_model()
    assert GraphCache().bind(model) is model


@torch.no_grad()
def test_replays_are_never_stale(graph_device):
    model, cache = random_model().to(graph_device).half(), GraphCache()

    def check(expected_captures):
        inputs = random_inputs(graph_device)
        result = cache.bind(model)(*inputs)
        torch.testing.assert_close(result, model(*inputs), rtol=0, atol=0)
        assert cache.captures == expected_captures
        return result

    with torch.inference_mode():
        first = check(1)
    kept = first.clone()
    check(1)
    model.blocks[1].attn.lam.data.add_(1)
    model.load_state_dict({"head.bias": torch.randn(16)}, strict=False)
    check(1)
    assert torch.equal(first, kept)
    model.head.weight.data = torch.randn_like(model.head.weight)
    check(2)
    with colofast.backend("torch"):
        check(3)
    model.bfloat16()
    check(4)
    assert len(copy.deepcopy(cache)) == 0


@torch.no_grad()
def test_the_least_recently_used_graph_goes(graph_device):
    model, cache = random_model().to(graph_device).half(), GraphCache(capacity=2)
    for batch, captures in (1, 1), (2, 2), (1, 2), (3, 3), (1, 3), (2, 4):
        inputs = random_inputs(graph_device, batch)
        torch.testing.assert_close(cache.bind(model)(*inputs), model(*inputs), rtol=0, atol=0)
        assert cache.captures == captures
    assert len(cache) == 2
