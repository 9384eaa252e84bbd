"""LlamaGen's GPT and VQ model, which EndoGen's release uses too."""

import pytest
import torch
from torch import nn

import colofast
from tests.patching import look_alikes
from tests.patching.subjects import Subject, assert_same, calls, gpt, reasons, vq


@pytest.fixture
def every_op():
    """On a CPU, `auto` leaves the GPT's norms and feed-forward layers to their own code."""
    with colofast.backend("torch"):
        yield


def hook(name):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda module, args, out: out.cumsum(1) / 2)


def replace(name, layer):
    return lambda model: model.set_submodule(name, layer())


def changed_alike(plain, change):
    twin = plain.patched()
    for subject in (plain, twin):
        torch.manual_seed(1)
        change(subject.model)
    return twin, plain


@pytest.mark.parametrize("training", [False, True])
def test_the_gpt_draws_the_same_dropout_through_every_fused_op(training, every_op, monkeypatch):
    plain = gpt(dropout=0.2)
    plain.model.train(training)
    twin = plain.patched()
    used = [calls(monkeypatch, name) for name in ("rms_norm", "rope", "swiglu_mlp")]
    assert_same(twin, plain)
    assert list(map(len, used)) == [5, 2, 2]


def test_the_gpt_runs_on_the_kernels(device):
    plain = gpt().to(device)
    del plain.model.layers[1]
    twin = plain.patched()
    with colofast.backend("triton"):
        assert_same(twin, plain)


@pytest.mark.parametrize("differentiates", [False, True])
def test_cached_steps_give_the_whole_sequences_logits(differentiates, every_op):
    plain = gpt()
    (tokens, labels), model = plain.args, plain.patched().model
    model.setup_caches(len(tokens))
    with torch.set_grad_enabled(differentiates):
        steps = [model(tokens[:, positions], labels, positions)[0] for positions in torch.arange(6).split([3, 1, 2])]
    torch.testing.assert_close(torch.cat(steps, 1), expected := plain())
    if differentiates:
        pairs = (torch.cat(steps, 1), model), (expected, plain.model)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), each.tok_embeddings.weight) for y, each in pairs))


GPT_CHANGES = {
    "hook on a norm": hook("layers.0.ffn_norm"),
    "hook on a gate": hook("layers.0.feed_forward.w1"),
    "hook on the projection": hook("layers.1.attention.wqkv"),
    "a bias": replace("layers.0.feed_forward.w2", lambda: nn.Linear(24, 16)),
    "another norm": replace("layers.0.attention_norm", lambda: nn.LayerNorm(16)),
    "a norm's helper": lambda model: setattr(model.layers[0].ffn_norm, "_norm", torch.tanh),
    "a table in another dtype": lambda model: setattr(model, "freqs_cis", model.freqs_cis.bfloat16()),
}


@pytest.mark.parametrize("name", GPT_CHANGES)
def test_what_users_add_to_the_gpt_is_respected(name, every_op):
    assert_same(*changed_alike(gpt(), GPT_CHANGES[name]))


def test_a_norm_keeps_its_dtype_under_autocast(every_op):
    with torch.autocast("cpu"):
        assert gpt().patched().model.norm(torch.ones(2, 16)).dtype is torch.float32


def test_shared_keys_are_left_and_the_rest_is_fused():
    plain = gpt(kv_heads=1)
    twin = plain.copy()
    assert "share keys" in reasons(colofast.patch(twin.model))["layers.0.attention"]
    assert_same(twin, plain)


def test_an_attention_that_differs_only_with_a_cache_is_left():
    class Louder(nn.Module):
        def forward(self, x, freqs_cis=None, input_pos=None, mask=None):
            gain = 1 if self.kv_cache is None else 2
            return look_alikes.CausalAttention.forward(self, x, freqs_cis, input_pos, mask) * gain

    model = gpt().model
    model.layers[0].attention.__class__ = Louder
    assert "computes something other" in reasons(colofast.patch(model))["layers.0.attention"]


VQ_CHANGES = {
    "none": lambda model: None,
    "hook on a block": hook("encoder.mid.0"),
    "hook on attention": hook("decoder.mid.1"),
    "hook on a query": hook("decoder.mid.1.q"),
    "hook on an enlarging convolution": hook("decoder.conv_blocks.0.upsample.conv"),
    "dropout": replace("encoder.mid.0.dropout", lambda: nn.Dropout(0.3)),
    "batch norm": replace("encoder.mid.0.norm1", lambda: nn.BatchNorm2d(8)),
    "a new block": replace("decoder.mid.0", lambda: look_alikes.ResidualBlock(8, 8)),
    "pooling": lambda model: setattr(model.encoder.conv_blocks[0].downsample, "with_conv", False),
}


@pytest.mark.parametrize("name", VQ_CHANGES)
def test_what_users_add_to_the_vq_model_is_respected(name):
    assert_same(*changed_alike(vq(), VQ_CHANGES[name]))


def test_the_vq_model_is_patched_whole_and_calls_no_norm(every_op, monkeypatch):
    plain = vq()
    plain.model.encoder.conv_blocks[1].res[0] = look_alikes.ResidualBlock(4, 8, wide_shortcut=True)
    twin = plain.copy()
    assert not colofast.patch(twin.model).left
    norms = calls(monkeypatch, "group_norm_silu")
    assert_same(twin, plain)
    assert len(norms) == sum(isinstance(layer, nn.GroupNorm) for layer in plain.model.modules())


def test_an_edited_block_is_called_between_fused_ones():
    class Scaled(nn.Module):
        def forward(self, x):
            return look_alikes.ResidualBlock.forward(self, x.view(-1).view_as(x)) / 2

    plain = vq()
    plain.model.decoder.mid[0].__class__ = Scaled
    twin = plain.copy()
    assert list(reasons(colofast.patch(twin.model))) == ["decoder.mid.0"]
    assert_same(twin, plain)


def test_an_unbatched_image_goes_to_the_layers_own_forward():
    plain = Subject(vq().model.decoder.conv_blocks[0].upsample, (torch.randn(8, 3, 4),))
    model = vq().patched().model
    assert_same(plain.using(model.decoder.conv_blocks[0].upsample), plain)
