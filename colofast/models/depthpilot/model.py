"""DepthPilot: Stable Video Diffusion's UNet, with depth let in by PDA and a KAN after each block."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from colofast import ops
from colofast.models.base import Base, Model, load_weights
from colofast.models.pretrained import load_part, recorded_name
from colofast.nn import KANLinear
from colofast.patching.apply import swap_layers
from colofast.patching.clip_cache import ClipCache
from colofast.specs.depthpilot import DEPTH_ENTERS_AFTER, DepthPilotConfig

MOTION_BUCKET, NOISE_AUG_STRENGTH = 127, 0.02  # SVD's usual values, and those that we train with
_DIGEST_VALUES = 4096  # taken from each tensor


def added_time_ids(fps: float, motion_bucket: int = MOTION_BUCKET, noise: float = NOISE_AUG_STRENGTH) -> list[float]:
    return [fps - 1, motion_bucket, noise]


class DepthEncoder(nn.Module):
    """(N, 1, H, W) -> (N, outputs, H / 2^halvings, W / 2^halvings). It has no norm, which would erase distance."""

    def __init__(self, width: int, outputs: int, halvings: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        inputs = 1
        for level in reversed(range(halvings)):
            own = max(width >> level, min(width, 16))
            layers += [nn.Conv2d(inputs, own, 3, 2, 1), nn.SiLU()]
            if level:
                layers += [nn.Conv2d(own, own, 3, 1, 1), nn.SiLU()]
            inputs = own
        self.down = nn.Sequential(*layers)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, 1, 1), nn.SiLU(), nn.Conv2d(width, width, 3, 1, 1))
            for _ in range(2)
        )
        self.out = nn.Conv2d(width, outputs, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):  # torch's default would shrink the signal at each layer
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, depth: Tensor) -> Tensor:
        x = self.down[0](depth).contiguous(memory_format=torch.channels_last)  # one channel has no layout to pass on
        x = self.down[1:](x)
        for block in self.blocks:
            x = x + block(x)
        return self.out(F.silu(x))


class ASDBlock(nn.Module):
    """Adaptive spline denoising: `x + KAN(LayerNorm(x))` over the channels of (N, C, H, W)."""

    def __init__(self, width: int, grid_size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.kan = KANLinear(width, width, grid_size)
        # It adds zero. The scaler multiplies the coefficients, so it starts at one, or neither would have a gradient.
        nn.init.zeros_(self.kan.base_weight)
        nn.init.zeros_(self.kan.spline_weight)
        nn.init.ones_(self.kan.spline_scaler)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.kan(self.norm(x.movedim(1, -1))).movedim(-1, 1)


class DepthPilot(Model):
    """Stable Video Diffusion's UNet with an adapter: a depth encoder, PDA's γ and the ASD blocks.

    `unet` is diffusers' own class, patched, under SVD's keys. A fresh adapter changes nothing.

    Args:
        config: The sizes, and which parts of the adapter there are.
        unet: A UNet to build on. By default a new one is made from `config`.

    Example:
        >>> model = DepthPilot(DepthPilotConfig.preset("tiny"))
        >>> any(name.startswith("unet.") for name in model.adapter_state())
        False
    """

    config: DepthPilotConfig

    def __init__(self, config: DepthPilotConfig, unet: Any = None) -> None:
        from diffusers import UNetSpatioTemporalConditionModel

        from colofast.patching.svd.unet import block_widths

        super().__init__()
        self.config = config
        self.unet = UNetSpatioTemporalConditionModel(**config.unet_settings) if unet is None else unet
        swap_layers(self.unet)
        widths = block_widths(self.unet)
        if config.pda:
            halvings = config.downscale.bit_length() - (self.unet.down_blocks[0].downsamplers is None)
            if not halvings:
                raise ValueError("depth needs a VAE, or a UNet with two levels or more")
            self.depth_encoder = DepthEncoder(config.depth_width, widths[DEPTH_ENTERS_AFTER], halvings)
            self.gamma = nn.Parameter(torch.zeros(()))
        followed = () if not config.asd else widths if config.asd_after is None else config.asd_after
        if unknown := [name for name in followed if name not in widths]:
            raise ValueError(f"asd_after names {unknown[0]!r}, and the UNet's blocks are {', '.join(widths)}")
        self.asd = nn.ModuleDict({_key(name): ASDBlock(widths[name], config.grid_size) for name in followed})

    @classmethod
    def from_svd(cls, name: str | Path, **changes: Any) -> Self:
        """Puts a fresh adapter on the UNet of an SVD pipeline.

        Args:
            name: The pipeline's folder or Hub id, such as "stabilityai/stable-video-diffusion-img2vid".
            **changes: Fields of `DepthPilotConfig`.
        """
        from diffusers import AutoencoderKLTemporalDecoder, UNetSpatioTemporalConditionModel

        unet = load_part(UNetSpatioTemporalConditionModel, name, "unet", "SVD UNet")
        levels = len(AutoencoderKLTemporalDecoder.load_config(str(name), subfolder="vae")["block_out_channels"])
        model = cls(DepthPilotConfig.of_unet(unet.config, **{"downscale": 2 ** (levels - 1)} | changes), unet)
        model.base = Base(recorded_name(name), model.unet_digest())
        return model

    @classmethod
    def from_adapter(cls, config: DepthPilotConfig, weights: Mapping[str, Tensor], base: Base) -> Self:
        """Its UNet is on the meta device, until that of `base` is put in its place."""
        with torch.device("meta"):
            model = cls(config)
        unet = model._modules.pop("unet")
        load_weights(model, weights)
        model.unet, model.base = unet, base
        return model.eval()

    def adapted(self, **changes: Any) -> Self:
        """A model with these fields changed. It shares this UNet, and has this adapter's weights where they fit."""
        model = type(self)(replace(self.config, **changes), self.unet)
        fresh = model.adapter_state()
        kept = {name: x for name, x in self.adapter_state().items() if name in fresh and fresh[name].shape == x.shape}
        model.load_state_dict(kept, strict=False)
        model.base = self.base
        return model.to(self.unet.device, self.unet.dtype)

    def adapter_state(self) -> dict[str, Tensor]:
        """The depth encoder, γ and the ASD blocks: all that the second stage of training changes."""
        return {name: value for name, value in self.state_dict().items() if not name.startswith("unet.")}

    def unet_digest(self) -> str:
        """Tells UNets apart at once, by values spread over each tensor. A copy in fp16 counts as the same UNet."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.unet.state_dict().items()):
            values = tensor.flatten()[:: max(tensor.numel() // _DIGEST_VALUES, 1) | 1]
            digest.update(f"{name}{tuple(tensor.shape)}".encode() + values.half().cpu().numpy().tobytes())
        return digest.hexdigest()

    def encode_depth(self, depth: Tensor) -> Tensor:
        """Normalised depth (B, F, H, W) -> features (B * F, C, h, w), which serve every step of sampling."""
        return self.depth_encoder(depth.flatten(0, 1)[:, None].to(self.gamma.dtype))

    def forward(
        self,
        latents: Tensor,
        timesteps: Tensor,
        embedding: Tensor | ClipCache,
        time_ids: Tensor,
        depth: Tensor | None = None,
        reference: Tensor | None = None,
        *,
        depth_features: Tensor | None = None,
    ) -> Tensor:
        """Predicts the velocity of noisy latents, in their shape.

        Args:
            latents: (B, F, C, h, w), scaled to unit variance.
            timesteps: (B,).
            embedding: The reference image's embedding, (B, 1, width), or a `ClipCache` of it.
            time_ids: (B, 3): the frame rate less one, the motion bucket and the strength of the reference's noise.
            depth: Normalised depth, (B, F, H, W). With neither this nor `depth_features`, the model runs without depth.
            reference: The reference image's latent, (B, C, h, w). By default it is zeros.
            depth_features: The result of `encode_depth`, in place of `depth`.
        """
        from colofast.patching.svd.unet import run_unet

        if depth is not None and self.config.pda:
            expected = (*latents.shape[:2], *(side * self.config.downscale for side in latents.shape[3:]))
            if depth.shape != expected:
                raise ValueError(f"depth must be {expected} for these latents, not {tuple(depth.shape)}")
            depth_features = self.encode_depth(depth)

        def after_block(name: str, x: Tensor) -> Tensor:
            if name == DEPTH_ENTERS_AFTER and depth_features is not None:
                x = ops.pda(x, depth_features, self.gamma)
            return self.asd[_key(name)](x) if _key(name) in self.asd else x

        pinned = torch.zeros_like(latents) if reference is None else reference[:, None].expand_as(latents)
        sample = torch.cat([latents, pinned], 2).to(self.unet.conv_in.weight.dtype)
        return run_unet(self.unet, sample, timesteps, embedding, time_ids, after_block)


def _key(block: str) -> str:
    return block.replace(".", "_")  # a module's name cannot hold a dot
