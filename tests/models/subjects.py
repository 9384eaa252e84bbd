import torch

from colofast.models import ColoDiff, ColoDiffConfig

ATTRIBUTES = {"finding": ("normal", "polyp"), "modality": ("wl", "nbi", "normal")}


def random_model(**changes):
    """A very small model in which no weight is zero."""
    settings = {"depth": 2, "width": 32, "heads": 2, "frames": 3, "latent_size": (4, 6), "attributes": ATTRIBUTES}
    model = ColoDiff(ColoDiffConfig(**settings | changes))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5 if weight.ndim == 2 else 0.3)
    return model.eval()


def random_inputs(device="cpu", batch=2):
    latents, timesteps = torch.randn(batch, 3, 4, 4, 6), torch.randint(1000, (batch, 3))
    return latents.to(device), timesteps.to(device), torch.randint(3, (batch, 2)).to(device)
