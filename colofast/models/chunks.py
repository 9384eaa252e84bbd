"""How many pixels pass through an autoencoder at once, so that memory does not grow with a video's length."""

from weakref import WeakKeyDictionary

import torch
from torch import nn

CHUNK_PIXELS_CPU = 4 * 128 * 128
CHUNK_PIXELS_GPU = 8 * 640 * 512  # fills the largest card; a smaller one takes a half, a quarter and so on
# The SD VAE's activations peak at 640 values for each pixel, and the allocator's gaps take about the rest.
VALUES_PER_PIXEL = 1024
SHARE = 1 / 3  # of the free memory. Each stream has a decoder's graph of its own, and the model needs room too.

_chosen: WeakKeyDictionary[nn.Module, dict[tuple[object, ...], int]] = WeakKeyDictionary()


def chunk_pixels(coder: nn.Module) -> int:
    """For a coder that takes each frame alone, so that the chunk changes only how sums are rounded."""
    return fitting_pixels(coder, CHUNK_PIXELS_GPU, SHARE) if next(coder.parameters()).is_cuda else CHUNK_PIXELS_CPU


def is_short_of_memory(coder: nn.Module) -> bool:
    """Whether `coder` is on a GPU that has no room for its largest chunk."""
    return next(coder.parameters()).is_cuda and chunk_pixels(coder) < CHUNK_PIXELS_GPU


def fitting_pixels(coder: nn.Module, most: int, share: float) -> int:
    """`most`, halved until the activations fit in that share of the free memory of the GPU that holds `coder`.

    The answer stands for as long as there is room for it, since another size would need another CUDA graph.
    """
    weight = next(coder.parameters())
    device, pixel_bytes = weight.device, VALUES_PER_PIXEL * weight.element_size()
    chosen, key = _chosen.setdefault(coder, {}), (device, pixel_bytes, most)
    if torch.cuda.is_current_stream_capturing():
        return chosen.get(key, most)
    if key not in chosen or chosen[key] * pixel_bytes > _free_bytes(device) + _cached_bytes(device):
        torch.cuda.empty_cache()  # what stays cached is in graphs' pools, where nothing else can use it
        pixels, room = most, share * _free_bytes(device)
        while pixels > 1 and pixels * pixel_bytes > room:
            pixels //= 2
        chosen[key] = pixels
    return chosen[key]


def _free_bytes(device: torch.device) -> float:
    """What torch may still take from the driver."""
    free, total = torch.cuda.mem_get_info(device)
    return min(free, total * torch.cuda.get_per_process_memory_fraction(device) - torch.cuda.memory_reserved(device))


def _cached_bytes(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
