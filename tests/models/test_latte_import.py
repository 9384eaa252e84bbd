import argparse
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

import colofast
from colofast.models import ColoDiff
from colofast.models.colodiff.model import frame_table, position_table
from colofast.sampling import plan_steps
from tests.checks import relative_error


def released_weights(width=16, depth=2, classes=0):
    """Random weights under the names and shapes that Latte saves."""
    linears = {
        "t_embedder.mlp.0": (width, 256),
        "t_embedder.mlp.2": (width, width),
        "final_layer.adaLN_modulation.1": (2 * width, width),
        "final_layer.linear": (32, width),
        "x_embedder.proj": (width, 4, 2, 2),
    }
    in_block = {
        "attn.qkv": (3, 1),
        "attn.proj": (1, 1),
        "mlp.fc1": (4, 1),
        "mlp.fc2": (1, 4),
        "adaLN_modulation.1": (6, 1),
    }
    for index in range(depth):
        linears |= {f"blocks.{index}.{name}": (out * width, inner * width) for name, (out, inner) in in_block.items()}
    weights = {"pos_embed": torch.randn(1, 4, width), "temp_embed": torch.randn(1, 3, width)}
    for name, shape in linears.items():
        weights |= {f"{name}.weight": torch.randn(shape) / 4, f"{name}.bias": torch.randn(shape[0])}
    if classes:
        weights["y_embedder.embedding_table.weight"] = torch.randn(classes + 1, width)
    return weights


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_conformance(shared, device, backend):
    model = ColoDiff.from_checkpoint(shared / "conformance/latte.pt", num_heads=2).to(device)
    case = load_file(shared / "conformance/latte.safetensors", device=str(device))
    with colofast.backend(backend), torch.no_grad():
        assert relative_error(model(case["latents"], case["timesteps"], case["labels"]), case["output"]) < 1e-4
        latents = case["latents"]
        for step in plan_steps(5, "ddim"):
            timesteps = torch.full((len(latents),), step.timestep)
            latents = step.advance(latents, model(latents, timesteps, case["labels"]))
    assert relative_error(latents, case["ddim5"]) < 1e-4


def test_computed_tables_are_the_released_ones(shared):
    model = ColoDiff.from_checkpoint(shared / "conformance/latte.pt", num_heads=2)
    side = model.config.latent_size[0] // 2
    torch.testing.assert_close(position_table(side, side, 144), model.pos_embed, rtol=0, atol=5e-4)  # stored in fp16
    torch.testing.assert_close(frame_table(6, 144), model.frame_embed, rtol=0, atol=5e-4)


def test_endora_file(tmp_path):
    ema = released_weights(384) | {f"{name}.weight": torch.randn(2, 2) for name in ("linear", "linear_2", "cov")}
    torch.save({"model": released_weights(384), "ema": ema, "args": argparse.Namespace(lr=1)}, tmp_path / "endora.pt")
    model = ColoDiff.from_checkpoint(tmp_path / "endora.pt")
    config = model.config
    assert (config.heads, config.attributes, config.frames, config.latent_size) == (6, {}, 3, (4, 4))
    assert torch.equal(model.head.weight, ema["final_layer.linear.weight"])
    assert torch.equal(model.pos_embed, ema["pos_embed"][0])
    assert model(torch.randn(1, 3, 4, 4, 4), torch.tensor([5])).shape == (1, 3, 8, 4, 4)


def test_bare_half_precision_safetensors_from_ddp(tmp_path):
    save_file(
        {f"module.{name}": x.half() for name, x in released_weights(classes=2).items()}, tmp_path / "a.safetensors"
    )
    model = ColoDiff.from_checkpoint(tmp_path / "a.safetensors", num_heads=2)
    assert model.config.attributes == {"label": ("0", "1")}
    assert {x.dtype for x in model.state_dict().values()} == {torch.float32}


def test_a_file_that_would_run_code_is_refused(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"ema": released_weights(), "extra": MakesAFolder()}, tmp_path / "a.pt")
    with pytest.raises(ValueError, match="could run code"):
        ColoDiff.from_checkpoint(tmp_path / "a.pt", num_heads=2)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("pos_embed"), "'pos_embed' is missing"),
        (lambda w: w.pop("blocks.1.mlp.fc2.bias"), "1 weights are missing, blocks.1.mlp.fc2.bias first"),
        (lambda w: w.update({"text_projection.weight": torch.ones(1)}), "no place in the model, text_projection"),
        (lambda w: w.update({"blocks.0.attn.proj.bias": torch.ones(3)}), r"is \(3,\), and the model needs \(16,\)"),
        (lambda w: w.update({"step": 3}), "holds no state dict"),
    ],
)
def test_wrong_contents(tmp_path, change, message):
    weights = released_weights()
    change(weights)
    torch.save(weights, tmp_path / "a.pt")
    with pytest.raises(ValueError, match=message):
        ColoDiff.from_checkpoint(tmp_path / "a.pt", num_heads=2)


@pytest.mark.parametrize("kept", [0, 10, 5000])
def test_truncated_file_gets_one_line(tmp_path, kept):
    path = tmp_path / "a.pt"
    torch.save(released_weights(), path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"\A[^\n]*a\.pt is damaged[^\n]*\Z"):
        ColoDiff.from_checkpoint(path, num_heads=2)


def test_unusual_width_needs_the_number_of_heads(tmp_path):
    torch.save(released_weights(), tmp_path / "a.pt")
    with pytest.raises(ValueError, match="give num_heads"):
        ColoDiff.from_checkpoint(tmp_path / "a.pt")


def test_load_takes_the_number_of_heads(tmp_path):
    torch.save(released_weights(), tmp_path / "a.pt")
    with pytest.raises(ValueError, match="channels"):  # it is past the import, and at the VAE
        colofast.load(tmp_path / "a.pt", num_heads=2, vae="none")
