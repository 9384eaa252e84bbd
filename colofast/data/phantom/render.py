"""A phantom clip from a seed: rays from the camera, lit by a lamp that travels with it.

Vectors are (frames, 3, rays), with 1 for the rays where a frame's rays share one.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.data.phantom.colon import POLYP_SPACING, Colon
from colofast.data.phantom.tissue import PHANTOM_ATTRIBUTES, Tissue

MAX_SIDE, MAX_FRAMES, MAX_PIXELS = 4096, 10_000, 2**29  # a clip's pixels take 8 bytes each
HALF_DIAGONAL = 1.3  # the tangent of half the angle of view from corner to corner, which is 105°
# Each ray is tried on every slice of the tube at once. On a CPU, that should stay in the cache.
_RAYS_AT_ONCE = {"cpu": 2**14, "other": 2**20}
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


class PhantomClip(NamedTuple):
    """A rendered clip. Edges are not antialiased, so colour, depth and mask always describe the same point.

    Attributes:
        frames: uint8 (frames, height, width, 3).
        depth: fp32 (frames, height, width), along the camera's axis, in radii of the tube.
        mask: bool (frames, height, width), true where a polyp shows.
    """

    frames: np.ndarray  # uint8 (frames, height, width, 3)
    depth: np.ndarray  # fp32 (frames, height, width): along the camera's axis, in radii of the tube
    mask: np.ndarray  # bool (frames, height, width): where a polyp shows


def check_clip_size(frames: int, height: int, width: int) -> None:
    if not (1 <= height <= MAX_SIDE and 1 <= width <= MAX_SIDE):
        raise ValueError(f"width and height must be from 1 to {MAX_SIDE}, not {width}x{height}")
    most = min(MAX_FRAMES, MAX_PIXELS // (height * width))
    if not 1 <= frames <= most:
        raise ValueError(f"a phantom clip of {width}x{height} has from 1 to {most} frames, not {frames}")


def check_labels(labels: Mapping[str, str]) -> None:
    for name, value in labels.items():
        if value not in PHANTOM_ATTRIBUTES.get(name, ()):
            known = "; ".join(f"{name}: {', '.join(values)}" for name, values in PHANTOM_ATTRIBUTES.items())
            raise ValueError(f"the phantom has no {name}={value}; it has {known}")


def render_phantom(
    seed: int,
    labels: Mapping[str, str] | None = None,
    frames: int = 16,
    height: int = 64,
    width: int = 64,
    device: str | torch.device | None = None,
) -> PhantomClip:
    """Renders one fly-through of a procedural colon.

    Args:
        seed: Fixes the tube, the textures and the motion, whatever the labels.
        labels: Values of `finding`, `modality` and `preparation`. The defaults are normal, wli and good.
        frames: A longer clip starts as a shorter one does.
        height: In pixels. Another size with the same proportions shows the same scene.
        width: In pixels.
        device: Where to render; by default the CPU.

    Example:
        >>> render_phantom(7, {"finding": "polyp"}, frames=2, height=16, width=20).depth.shape
        (2, 16, 20)
    """
    check_clip_size(frames, height, width)
    check_labels(labels := labels or {})
    labels = {name: labels.get(name, values[0]) for name, values in PHANTOM_ATTRIBUTES.items()}
    device, rng = torch.device(device or "cpu"), np.random.default_rng(seed)
    colon = Colon(rng)
    tissue = Tissue(rng, labels, device)

    pixel = 2 * HALF_DIAGONAL / math.hypot(height, width)
    rows, columns = ((torch.arange(side, device=device) - (side - 1) / 2) * pixel for side in (height, width))
    down, across = (grid.flatten() for grid in torch.meshgrid(rows, columns, indexing="ij"))
    position, axes = colon.camera(torch.arange(frames, device=device).float())
    shape = (frames, height * width)
    clip = PhantomClip(np.empty((*shape, 3), np.uint8), np.empty(shape, np.float32), np.empty(shape, bool))
    for when, where in _blocks(*shape, _RAYS_AT_ONCE.get(device.type, _RAYS_AT_ONCE["other"])):
        right, below, forward = axes[when, :, :, None].unbind(1)
        rays = forward + right * across[where] + below * down[where]
        parts = _render_rays(colon, tissue, position[when, :, None], rays, pixel, labels["finding"] == "polyp")
        for whole, part in zip(clip, parts, strict=True):
            whole[when, where] = part.cpu().numpy()
    return PhantomClip(*(whole.reshape(frames, height, width, *whole.shape[2:]) for whole in clip))


def _blocks(frames: int, pixels: int, rays: int) -> Iterator[tuple[slice, slice]]:
    together = max(rays // pixels, 1)
    for frame in range(0, frames, together):
        for start in range(0, pixels, rays):
            yield slice(frame, frame + together), slice(start, start + rays)


def _render_rays(
    colon: Colon, tissue: Tissue, origin: Tensor, rays: Tensor, pixel: float, has_polyps: bool
) -> tuple[Tensor, Tensor, Tensor]:
    depth, normal = trace_wall(colon, origin, rays)
    is_polyp = torch.zeros_like(depth, dtype=torch.bool)
    if has_polyps:
        polyps = trace_polyps(colon, origin, rays)
        is_polyp = polyps.depth < depth
        depth, normal = torch.minimum(depth, polyps.depth), torch.where(is_polyp[:, None], polyps.normal, normal)

    x, y, z = torch.addcmul(origin, rays, depth[:, None]).unbind(1)
    axis_x, axis_y = colon.axis(z)
    colour, ripples = tissue.surface(torch.atan2(y - axis_y, x - axis_x), z, depth * pixel, is_polyp)

    # The lamp is at the lens, so one cosine gives both the diffuse light and the wet highlights.
    to_camera = -unit(rays)
    facing = (normal * to_camera).sum(1).clamp(min=0)
    rippled = (unit(normal + 0.07 * F.pad(ripples, (0, 0, 0, 1))) * to_camera).sum(1).clamp(min=0.8)
    lamp = 1.5 / (1 + 0.22 * depth.square() * rays.square().sum(1)) * torch.exp(-(depth / 4.6).pow(4))
    light = (colour * (0.22 + 0.78 * facing)[:, None] + 0.9 * rippled.pow(110)[:, None]) * lamp[:, None]
    return (light.clamp(0, 1).pow(1 / 1.9) * 255).round().to(torch.uint8).mT, depth, is_polyp
