import copy

import pytest
import torch

import colofast
from bench.rivals.colodiff import PlainColoDiff
from colofast.models import ColoDiff, ColoDiffConfig
from colofast.nn import TimeStreamAttention
from tests import checks
from tests.models.subjects import random_inputs, random_model


def output_and_gradients(network, model, inputs):
    out = network(*inputs)
    direction = torch.linspace(-1, 1, out.numel()).view(out.shape).bfloat16().to(out)
    return out, torch.cat([grad.flatten() for grad in torch.autograd.grad(out, list(model.parameters()), direction)])


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_matches_plain_pytorch(device, dtype, backend):
    model = random_model(attributes={"finding": ("normal", "polyp")}).to(device, dtype)
    exact_model = copy.deepcopy(model).double()
    latents, timesteps, labels = random_inputs(device)
    inputs = latents.to(dtype), timesteps, labels[:, :1]
    with colofast.backend(backend):
        ours = output_and_gradients(model, model, inputs)
    plain = output_and_gradients(PlainColoDiff(model, compiled=False), model, inputs)
    exact = output_and_gradients(PlainColoDiff(exact_model, compiled=False), exact_model, inputs)
    for factor, *results in zip((2, 3), ours, plain, exact, strict=True):
        checks.assert_as_accurate(*results, factor)


def test_a_fresh_model_predicts_zero_with_lam_at_zero():
    model = ColoDiff(random_model().config)
    assert not model(*random_inputs()).any()
    assert not any(block.attn.lam.any() for block in model.blocks)


@pytest.mark.parametrize(
    ("preset", "depth", "head_dim", "millions"),
    [("paper", 28, 64, 532), ("paper-deep", 56, 64, 1061), ("endora-xl", 28, 72, 673)],
)
def test_presets(preset, depth, head_dim, millions):
    with torch.device("meta"):
        model = ColoDiff(ColoDiffConfig.preset(preset))
    assert [isinstance(block.attn, TimeStreamAttention) for block in model.blocks] == [False, True] * (depth // 2)
    assert model.config.width // model.config.heads == head_dim
    assert sum(weight.numel() for weight in model.parameters()) / 1e6 == pytest.approx(millions, abs=1)


def test_timesteps_per_clip_and_per_frame_agree():
    model, (latents, timesteps, labels) = random_model(), random_inputs()
    per_clip = model(latents, timesteps[:, 0], labels)
    torch.testing.assert_close(model(latents, timesteps[:, :1].expand(2, 3), labels), per_clip)
    assert not torch.allclose(model(latents, timesteps, labels), per_clip)


def test_no_label_is_the_null_of_every_attribute_and_each_attribute_counts():
    model, (latents, timesteps, _) = random_model(), random_inputs(batch=1)
    null = model(latents, timesteps)
    torch.testing.assert_close(model(latents, timesteps, torch.tensor([[2, 3]])), null)
    for labels in [[0, 3]], [[2, 0]]:
        assert not torch.allclose(model(latents, timesteps, torch.tensor(labels)), null)


def test_clips_are_independent_at_any_size():
    model, latents, timesteps = random_model(), torch.randn(2, 17, 4, 6, 10), torch.tensor([3, 900])
    torch.testing.assert_close(model(latents, timesteps)[1:], model(latents[1:], timesteps[1:]))
    assert model(latents[:0], timesteps[:0]).shape == (0, 17, 4, 6, 10)


@pytest.mark.parametrize("timestream", [True, False])
def test_only_timestream_carries_anything_between_frames(timestream):
    model, (latents, *rest) = random_model(timestream=timestream), random_inputs()
    changed = latents.clone()
    changed[:, 0] += 1
    assert torch.allclose(model(changed, *rest)[:, 1:], model(latents, *rest)[:, 1:]) != timestream


def test_other_ablations():
    model = random_model(content_embed=False, learn_prototypes=False)
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert not [name for name in trained if "lam" in name or "content" in name or "prototypes" in name]
    assert not ColoDiff.from_weights(model.config, model.state_dict()).prototypes[0].weight.requires_grad


def test_gradient_checkpointing_changes_nothing(device):
    model, inputs = random_model().to(device), random_inputs(device, batch=1)
    with colofast.backend("triton"):
        expected = output_and_gradients(model, model, inputs)
        model.gradient_checkpointing = True
        torch.testing.assert_close(output_and_gradients(model, model, inputs), expected)


def test_compiles_whole_under_autocast(device):
    model, inputs = random_model().to(device), random_inputs(device, batch=1)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    expected = output_and_gradients(model, model, inputs)
    with colofast.backend("triton"):
        actual = output_and_gradients(torch.autocast(device.type, torch.float16)(compiled.__call__), model, inputs)
    assert actual[0].dtype == torch.float16
    assert max(map(checks.relative_error, actual, expected)) < 1e-2


def test_a_hook_on_an_mlp_layer_is_honoured():
    model, inputs = random_model(), random_inputs()
    before = model(*inputs)
    model.blocks[0].mlp.fc1.register_forward_hook(lambda layer, x, y: 2 * y)
    assert not torch.allclose(model(*inputs), before)


def test_adapting_keeps_the_function():
    model, (latents, timesteps, _) = random_model(content_embed=False, learn_variance=True), random_inputs(batch=1)
    changes = {"content_embed": True, "learn_variance": False, "frames": 5, "latent_size": (8, 8)}
    adapted = model.adapted(attributes={"finding": ("ulcer", "polyp", "normal")}, **changes)
    for new, old in (1, 1), (2, 0), (0, 2), (3, 2):  # polyp, normal, a new value, null
        expected = model(latents, timesteps, torch.tensor([[old, 3]]))[:, :, :4]
        torch.testing.assert_close(adapted(latents, timesteps, torch.tensor([new])), expected)
    with pytest.raises(ValueError, match="width is fixed by the weights at 32"):
        model.adapted(width=64)


def test_bad_input():
    model, (latents, timesteps, labels) = random_model(), random_inputs()
    for inputs, message in [
        ((latents[..., :5], timesteps), "multiples of 2"),
        ((latents[0], timesteps), r"latents must be \(batch, frames, 4, height, width\)"),
        ((latents, timesteps[:, :2]), r"timesteps must be \(2,\) or \(2, 3\)"),
        ((latents, timesteps, labels[:, 0]), r"labels must be integers shaped \(2, 2\)"),
        ((latents, timesteps, labels + 3), "labels of .* must be from 0 to"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(*inputs)
    with pytest.raises(ValueError, match=r"unknown preset 'huge'; choose from .*tiny"):
        ColoDiffConfig.preset("huge")
    with pytest.raises(ValueError, match="of the 5 heads"):
        ColoDiffConfig(heads=5)
