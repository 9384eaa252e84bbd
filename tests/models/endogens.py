"""Small random EndoGens and tokenizers, as modules and as released files."""

import argparse

import torch

from colofast.models import EndoGen, EndoGenConfig, VQTokenizer, VQTokenizerConfig

# Four frames of 8x8, each 2x2 tokens.
SMALL = {"depth": 2, "width": 32, "heads": 2, "vocab_size": 40, "grid_size": 4, "frames": 4, "downscale": 4}


def randomised(model):
    for weight in model.parameters():
        torch.nn.init.normal_(
            weight, mean=float(weight.ndim == 1), std=weight[0].numel() ** -0.5 / (1 + (weight.ndim == 1))
        )
    return model.eval()


def random_endogen(**fields):
    return randomised(EndoGen(EndoGenConfig(**SMALL | {"attributes": {"label": ("normal", "polyp")}} | fields)))


def random_tokenizer(**fields):
    small = {"widths": (8, 16), "res_blocks": 1, "latent_channels": 8, "vocab_size": 40, "groups": 2, "patch_size": 2}
    tokenizer = VQTokenizer(VQTokenizerConfig(**small | fields))
    for layer in tokenizer.modules():
        if isinstance(layer, torch.nn.Conv2d):  # some start at zero
            layer.reset_parameters()
    return tokenizer.eval()


def write_released_gpt(path, classes=3, key="model"):
    """One layer with one head of 64, as the released training script saves it."""
    model = random_endogen(depth=1, width=64, heads=1, attributes={"label": [str(index) for index in range(classes)]})
    weights = model.state_dict() | {"freqs_cis": torch.zeros(3)}
    torch.save({key: weights, "steps": 7, "args": argparse.Namespace(gpt_type="c2i")} if key else weights, path)
    return model


def write_released_tokenizer(path):
    tokenizer = random_tokenizer(widths=(32,) * 5, groups=32, patch_size=1)
    torch.save({"model": tokenizer.state_dict() | {"quantize.codebook_used": torch.zeros(9)}}, path)
    return tokenizer
