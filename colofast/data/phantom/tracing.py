"""Where rays meet the phantom. Vectors are (frames, 3, rays), with 1 for the rays where a frame's rays share one."""

from typing import NamedTuple

import torch
from torch import Tensor

from colofast.data.phantom.colon import POLYP_SPACING, Colon

REACH = 8.0  # along the tube; no light comes back from there
_SLICE = 0.125
_BISECTIONS = 4


class Hits(NamedTuple):
    depth: Tensor  # (frames, rays), in lengths of the ray's vector
    normal: Tensor  # (frames, 3, rays), of length 1 and facing the lumen


def unit(vectors: Tensor) -> Tensor:
    return vectors * vectors.square().sum(1, keepdim=True).rsqrt()


def trace_wall(colon: Colon, origin: Tensor, rays: Tensor) -> Hits:
    """Finds the first slice of the tube at which each ray is outside it, then closes in on the wall."""
    start, advance = origin[:, 2:], rays[:, 2:].clamp(min=0.05)  # a ray that points sideways meets the wall at once
    slope_x, slope_y = rays[:, :1] / advance, rays[:, 1:2] / advance

    def point(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return torch.addcmul(origin[:, :1], slope_x, z - start), torch.addcmul(origin[:, 1:2], slope_y, z - start), z

    def wall(z: Tensor) -> Tensor:
        return colon.wall(*point(z))

    # The slices stand still as the camera moves, or the edges of folds would shimmer.
    numbers = torch.arange(1, round(REACH / _SLICE) + 1, device=rays.device)[:, None]
    slices = (torch.floor(start / _SLICE) + numbers) * _SLICE  # (frames, slices, 1)
    far = torch.where(wall(slices) > 0, slices, slices[:, -1:]).amin(1, keepdim=True)
    near = torch.maximum(far - _SLICE, start)
    for _ in range(_BISECTIONS):
        middle = (near + far) / 2
        outside = wall(middle) > 0
        near, far = torch.where(outside, near, middle), torch.where(outside, middle, far)
    before, after = wall(near), wall(far)
    z = torch.lerp(near, far, torch.where(after > 0, before / (before - after), 1))

    with torch.inference_mode(False), torch.enable_grad():
        coordinates = [own.clone().requires_grad_() for own in point(z)]
        outward = torch.autograd.grad(colon.wall(*coordinates).sum(), coordinates)
    return Hits(((z - start) / advance)[:, 0], -unit(torch.cat(outward, 1)))


def trace_polyps(colon: Colon, origin: Tensor, rays: Tensor) -> Hits:
    """The nearest polyp on each ray, at an infinite depth where there is none."""
    centres, radii = colon.polyps(origin[:, 2, 0], round(REACH / POLYP_SPACING) + 2)  # the first is behind
    offsets = centres - origin.mT  # (frames, polyps, 3)
    length = rays.square().sum(1, keepdim=True)
    closest = (offsets[..., None] * rays[:, None]).sum(2) / length  # (frames, polyps, rays); no matmul, for TF32's sake
    half_chord = closest.square() - (offsets.square().sum(-1) - radii.square())[..., None] / length
    entry = closest - half_chord.clamp(min=0).sqrt()
    depth, nearest = torch.where((half_chord > 0) & (entry > 0), entry, torch.inf).min(1, keepdim=True)
    return Hits(depth[:, 0], unit(rays * depth - offsets.mT.gather(2, nearest.expand(-1, 3, -1))))
