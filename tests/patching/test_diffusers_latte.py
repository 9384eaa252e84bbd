import json

import pytest
import torch

import colofast
from tests.patching.subjects import assert_same, calls, diffusers_latte, reasons

diffusers = pytest.importorskip("diffusers")
processors = pytest.importorskip("diffusers.models.attention_processor")


@pytest.fixture
def temporal(monkeypatch):
    """The shapes on which attention ran across frames in place; empty where the transposes came back."""
    return calls(monkeypatch, "timestream_attention")


def test_the_transposes_are_gone_and_the_prompt_is_projected_once(temporal, monkeypatch):
    twin = diffusers_latte().patched()
    inputs, linear = [], torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, *rest: inputs.append(x.shape[:-1]) or linear(x, *rest))
    twin()
    assert temporal == [(2, 3, 8, 2, 32)] * 2
    assert {shape for shape in inputs if len(shape) == 2} == {(2 * 3, 8), (2, 5)}


@pytest.mark.parametrize(
    ("options", "in_place"),
    [
        ({"batch": 1}, True),
        ({"frames": 1}, True),
        ({"size": (5, 7)}, True),
        ({"attention_bias": False, "cross_attention_dim": None}, True),
        ({"activation_fn": "geglu"}, True),
        ({"dropout": 0.2}, False),
        ({"norm_elementwise_affine": True}, False),
        ({"norm_type": "layer_norm"}, False),
    ],
    ids=str,
)
def test_other_sizes_and_configs_match(options, in_place, temporal):
    plain = diffusers_latte(**options)
    assert_same(plain.patched(), plain)
    assert bool(temporal) == in_place


@pytest.mark.parametrize(
    "kwargs",
    [
        {"encoder_attention_mask": torch.tensor([[[0, 0, -1e4, 0, -1e4]], [[0, -1e4, 0, 0, 0]]]).repeat(3, 1, 1)},
        {"encoder_attention_mask": torch.arange(5) <= torch.arange(6)[:, None]},
        {"enable_temporal_attentions": False},
        {"return_dict": False},
    ],
    ids=["bias", "mask", "spatial only", "tuple"],
)
def test_call_options_match(kwargs):
    plain = diffusers_latte()
    plain.kwargs = kwargs
    twin = plain.patched()
    assert_same(twin, plain)
    assert type(twin.model(*plain.args, **kwargs)) is type(plain.model(*plain.args, **kwargs))


def test_prompts_for_another_batch_are_still_an_error():
    twin = diffusers_latte(batch=2).patched()
    x, t, prompts = twin.args
    for subject in (twin, diffusers_latte()):
        with pytest.raises(RuntimeError):
            subject.model(x, t, prompts[:1].expand(3, -1, -1))


class Smoothing(processors.AttnProcessor2_0):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask).cumsum(1) / 4


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("name", ["temporal_transformer_blocks.1.attn1", "transformer_blocks.0.attn2"])
def test_a_custom_processor_is_called_on_the_layout_it_expects(name, patch_first, temporal):
    plain = diffusers_latte()
    twin = plain.patched() if patch_first else plain.copy()
    for subject in (plain, twin):
        subject.model.get_submodule(name).set_processor(Smoothing())
    colofast.patch(twin.model)
    assert_same(twin, plain)
    assert bool(temporal) == (not name.startswith("temporal"))
    twin.model.get_submodule(name).set_processor(processors.AttnProcessor2_0())
    twin()
    assert temporal


def add_lora(model):
    peft = pytest.importorskip("peft")
    targets = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2"]
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False), model)


@pytest.mark.parametrize(
    ("change", "in_place"),
    [
        (add_lora, True),
        (lambda model: model.enable_gradient_checkpointing(), True),
        (lambda model: model.temporal_transformer_blocks[0].set_chunk_feed_forward(1, dim=1), False),
        (lambda model: model.transformer_blocks[0].attn2.to_k.register_forward_hook(lambda m, a, y: y.cumsum(0)), True),
    ],
    ids=["lora", "checkpointing", "chunking", "hook"],
)
def test_features_turned_on_after_patching(change, in_place, temporal):
    plain = diffusers_latte()
    twin = plain.patched()
    for subject in (plain, twin):
        torch.manual_seed(1)
        change(subject.model)
    assert_same(twin, plain)
    assert bool(temporal) == in_place


def test_gradient_checkpointing_recomputes_the_blocks(temporal):
    twin = diffusers_latte().patched()
    twin.model.enable_gradient_checkpointing()
    twin.results()
    assert len(temporal) == 2 * 2


def test_a_subclass_with_its_own_forward_keeps_it():
    class Doubled(diffusers.LatteTransformer3DModel):
        def forward(self, *args):
            return (2 * super().forward(*args).sample,)

    plain = diffusers_latte()
    plain.model.__class__ = Doubled
    twin = plain.copy()
    assert "not diffusers' own" in reasons(colofast.patch(twin.model))[""]
    assert_same(twin, plain)


def test_a_pipeline_samples_and_saves_as_before(tmp_path, temporal):
    subject = diffusers_latte()
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    pipe = diffusers.LattePipeline(None, None, vae, subject.model.eval(), diffusers.DDIMScheduler())
    pipe.set_progress_bar_config(disable=True)

    def sample():
        prompts = {"prompt_embeds": subject.args[2][:1], "negative_prompt_embeds": subject.args[2][1:]}
        sizes = {"video_length": 3, "height": 8, "width": 8, "num_inference_steps": 2}
        options = {"negative_prompt": None, "mask_feature": False, "output_type": "pt"}
        return pipe(**prompts, **sizes, **options, generator=torch.Generator().manual_seed(0)).frames

    expected = sample()
    assert "transformer" in [layer.name for layer in colofast.patch(pipe).swapped]
    torch.testing.assert_close(sample(), expected, rtol=0, atol=1e-4)
    assert temporal

    pipe.save_pretrained(tmp_path)
    index = json.loads((tmp_path / "model_index.json").read_text())
    assert index["transformer"] == ["diffusers", "LatteTransformer3DModel"]
    loaded = diffusers.LatteTransformer3DModel.from_pretrained(tmp_path / "transformer")
    assert "transformer" in colofast.unpatch(pipe)
    assert torch.equal(subject.using(loaded)(), subject())
