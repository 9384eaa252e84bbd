"""ColoDiff: a latent video transformer whose blocks attend within frames and across them in turn.

Tokens stay (batch, frames, patches, width) throughout. With no content embedding this is Latte and Endora.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from colofast import ops
from colofast.models.base import Model
from colofast.models.checks import label_table
from colofast.models.colodiff.fp8 import Fp8Block, check_fp8
from colofast.models.colodiff.latte import convert_latte
from colofast.nn import GeluMLP, TimeStreamAttention, ValueEmbedAttention
from colofast.specs.colodiff import ColoDiffConfig

# A branch's output and its gate, not yet added to the tokens: the next norm does that in the same pass.
GatedBranch = tuple[Tensor, Tensor] | tuple[None, None]
TIME_FEATURES = 256


def _angles(positions: Tensor, count: int) -> Tensor:
    return positions.float()[..., None] * 10000 ** (torch.arange(count, device=positions.device) / -count)


def _sin_cos(length: int, width: int, device: torch.device | None) -> Tensor:
    angles = _angles(torch.arange(length, device=device), width // 2)
    return torch.cat([angles.sin(), angles.cos()], -1)


def timestep_features(timesteps: Tensor) -> Tensor:
    """(...) -> (..., TIME_FEATURES), cosines first."""
    angles = _angles(timesteps, TIME_FEATURES // 2)
    return torch.cat([angles.cos(), angles.sin()], -1)


def frame_table(frames: int, width: int, device: torch.device | None = None) -> Tensor:
    """(frames, width)."""
    return _sin_cos(frames, width, device)


def position_table(rows: int, cols: int, width: int, device: torch.device | None = None) -> Tensor:
    """(rows × cols, width), row-major: the column's code, then the row's."""
    by_col = _sin_cos(cols, width // 2, device).expand(rows, -1, -1)
    by_row = _sin_cos(rows, width // 2, device)[:, None].expand(-1, cols, -1)
    return torch.cat([by_col, by_row], -1).flatten(0, 1)


class Prepared(NamedTuple):
    """All that a pass needs besides the latents, so that a sampler can make it ahead of its steps."""

    modulation: Tensor  # from `ColoDiff.modulate`
    positions: Tensor  # this and the next from `ColoDiff.codes`
    frame_codes: Tensor
    fp8: Sequence[Fp8Block] | None = None  # each block's weights, to run in fp8


class Block(nn.Module):
    def __init__(self, config: ColoDiffConfig, across_frames: bool) -> None:
        super().__init__()
        attention = TimeStreamAttention if across_frames else ValueEmbedAttention
        self.attn = attention(config.width, config.heads, content_embed=config.content_embed)
        self.mlp = GeluMLP(config.width, 4 * config.width)

    def forward(
        self,
        x: Tensor,
        pending: GatedBranch,
        modulation: Sequence[Tensor],
        embed: Tensor | None,
        code: Tensor | None,
        fp8: Fp8Block | None,
    ) -> tuple[Tensor, GatedBranch]:
        shift1, scale1, gate1, shift2, scale2, gate2 = modulation
        if fp8 is None:
            x, normed = ops.modulated_norm(x, shift1, scale1, *pending, code=code)
            x, normed = ops.modulated_norm(x, shift2, scale2, self.attn(normed, embed), gate1)
            return x, (self.mlp(normed), gate2)

        x, rows = ops.modulated_norm_fp8(x, shift1, scale1, *pending, code=code)
        attended = self.attn.attend(ops.fp8_linear(rows, fp8.qkv, self.attn.qkv.bias), embed)
        x, rows = ops.modulated_norm_fp8(x, shift2, scale2, attended, gate1)
        rows = ops.to_fp8(ops.fp8_linear(rows, fp8.fc1, self.mlp.fc1.bias), gelu=True)
        return x, (ops.fp8_linear(rows, fp8.fc2, self.mlp.fc2.bias), gate2)


class ColoDiff(Model):
    """The denoiser.

    Example:
        >>> model = ColoDiff(ColoDiffConfig.preset("tiny", attributes={"finding": ("normal", "polyp")}))
        >>> model(torch.randn(1, 16, 4, 16, 16), torch.tensor([500]), torch.tensor([1])).shape
        torch.Size([1, 16, 4, 16, 16])
    """

    CHECKPOINT_KEYS = ("ema", "model")
    config: ColoDiffConfig
    pos_embed: Tensor
    frame_embed: Tensor

    def __init__(self, config: ColoDiffConfig) -> None:
        super().__init__()
        self.config = config
        self.gradient_checkpointing = False
        width, patch = config.width, config.patch_size
        rows, cols = (side // patch for side in config.latent_size)

        self.patch_embed = nn.Linear(config.channels * patch**2, width)
        self.content_encoder = nn.Linear(config.channels * patch**2, width) if config.content_embed else None
        self.register_buffer("pos_embed", position_table(rows, cols, width))
        self.register_buffer("frame_embed", frame_table(config.frames, width))
        self.time_mlp = nn.Sequential(nn.Linear(TIME_FEATURES, width), nn.SiLU(), nn.Linear(width, width))
        self.prototypes = nn.ModuleList(nn.Embedding(null + 1, width) for null in config.null_labels)
        self.prototypes.requires_grad_(config.learn_prototypes)
        # Six vectors for each block and two for the last norm, from one matrix product.
        self.modulation = nn.Linear(width, (6 * config.depth + 2) * width)
        self.blocks = nn.ModuleList(Block(config, config.timestream and i % 2 == 1) for i in range(config.depth))
        self.head = nn.Linear(width, patch**2 * config.out_channels)
        self._initialise()

    def _initialise(self) -> None:
        layer: Any
        for layer in self.modules():
            if layer in (self.modulation, self.head):
                nn.init.zeros_(layer.weight)
            elif layer in (self.time_mlp[0], self.time_mlp[2]) or isinstance(layer, nn.Embedding):
                nn.init.normal_(layer.weight, std=0.02)
            elif isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
            if isinstance(layer, nn.Linear):
                nn.init.zeros_(layer.bias)

    def forward(self, latents: Tensor, timesteps: Tensor | Prepared, labels: Tensor | None = None) -> Tensor:
        """The prediction that the configuration names, shaped like `latents`; a learned variance doubles the channels.

        `latents` is (batch, frames, channels, height, width). `timesteps` is (batch,) or (batch, frames). `labels` is
        (batch,) or (batch, attributes), where the index after an attribute's last value is its null; None is all null.
        A `Prepared` stands in for both.
        """
        self._check(latents, timesteps)
        prepared = timesteps
        if not isinstance(prepared, Prepared):
            prepared = Prepared(self.modulate(prepared, labels), *self.codes(latents.shape))
        config, patch = self.config, self.config.patch_size
        rows, cols = latents.shape[3] // patch, latents.shape[4] // patch

        patches = latents.unflatten(4, (cols, patch)).unflatten(3, (rows, patch)).permute(0, 1, 3, 5, 2, 4, 6)
        patches = patches.to(self.pos_embed.dtype, memory_format=torch.contiguous_format)  # one copy does both
        patches = patches.flatten(4).flatten(2, 3)  # (B, F, P, channels × patch²)
        x = self.patch_embed(patches)
        embed = None if self.content_encoder is None else self.content_encoder(patches)
        modulation = prepared.modulation.unflatten(-1, (-1, config.width)).unbind(-2)

        pending: Any = (None, None)
        codes = {0: prepared.positions, 1: prepared.frame_codes}  # added by the first norm of these blocks
        for index, block in enumerate(self.blocks):
            fp8 = None if prepared.fp8 is None else prepared.fp8[index]
            arguments = x, pending, modulation[6 * index : 6 * index + 6], embed, codes.get(index), fp8
            recompute = self.gradient_checkpointing and torch.is_grad_enabled()
            x, pending = checkpoint(block, *arguments, use_reentrant=False) if recompute else block(*arguments)
        out = self.head(ops.modulated_norm(x, modulation[-2], modulation[-1], *pending)[1])

        out = out.unflatten(3, (patch, patch, config.out_channels)).unflatten(2, (rows, cols))
        return out.permute(0, 1, 6, 2, 4, 3, 5).flatten(5, 6).flatten(3, 4)

    def modulate(self, timesteps: Tensor, labels: Tensor | None = None) -> Tensor:
        """Every norm's shift, scale and gate: (batch, n, 1, values) for (batch, n) timesteps, of frames or of steps."""
        device = self.pos_embed.device
        table = timesteps if timesteps.ndim == 2 else timesteps[:, None]
        condition = self.time_mlp(timestep_features(table.to(device)).to(self.pos_embed.dtype))
        if labels is not None:
            # Reading values back from a GPU would stall it, and its embedding kernel checks them anyway.
            labels = label_table(labels, len(timesteps), self.config.attributes, labels.is_cpu).to(device)
        prototypes: Any
        for attribute, prototypes in enumerate(self.prototypes):
            rows = prototypes.weight[-1] if labels is None else prototypes(labels[:, attribute, None])
            condition = condition + rows
        return self.modulation(F.silu(condition[:, :, None]))

    def codes(self, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The codes of positions, (patches, width), and of frames, (frames, 1, width), for latents of this shape."""
        config, positions, frame_codes = self.config, self.pos_embed, self.frame_embed
        if tuple(shape[3:]) != config.latent_size:
            rows, cols = shape[3] // config.patch_size, shape[4] // config.patch_size
            positions = position_table(rows, cols, config.width, positions.device).to(positions.dtype)
        if shape[1] != config.frames:
            frame_codes = frame_table(shape[1], config.width, frame_codes.device).to(frame_codes.dtype)
        return positions, frame_codes[:, None]

    def check_fp8(self) -> None:
        check_fp8(self)

    def _check(self, latents: Tensor, timesteps: Tensor | Prepared) -> None:
        channels, patch, shape = self.config.channels, self.config.patch_size, latents.shape
        if latents.ndim != 5 or shape[2] != channels or shape[3] % patch or shape[4] % patch:
            raise ValueError(
                f"latents must be (batch, frames, {channels}, height, width) with sides that are multiples of {patch}, "
                f"and got {tuple(shape)}"
            )
        if isinstance(timesteps, Tensor) and timesteps.shape != shape[:1] and timesteps.shape != shape[:2]:
            raise ValueError(
                f"timesteps must be {tuple(shape[:1])} or {tuple(shape[:2])}, not {tuple(timesteps.shape)}"
            )

    @classmethod
    def from_released(cls, weights: Mapping[str, Tensor], **fields: Any) -> Self:
        return cls.from_weights(*convert_latte(weights, **fields))

    @classmethod
    def from_checkpoint(cls, path: str | Path, num_heads: int | None = None) -> Self:
        """Import a Latte or Endora file in fp32. These do not store `num_heads`, so unusual widths need it."""
        return cls.from_file(path, num_heads=num_heads)

    def adapted(self, **changes: Any) -> Self:
        """A new fp32 model on the CPU with these weights and a changed configuration, to fine-tune.

        Size, frames, attributes, the ablations and the training fields may change. Prototypes follow their names, and a
        new value starts from its attribute's null. What has no counterpart here keeps its initial value.
        """
        old, config = self.config, replace(self.config, **changes)
        for name in "depth", "width", "heads", "patch_size", "channels":
            if getattr(config, name) != getattr(old, name):
                raise ValueError(f"{name} is fixed by the weights at {getattr(old, name)}, not {getattr(config, name)}")
        model = type(self)(config)
        source, target = self.state_dict(), model.state_dict()  # target shares the new model's storage
        resized = {"pos_embed": config.latent_size != old.latent_size, "frame_embed": config.frames != old.frames}
        for name in source.keys() & target.keys():
            if name.startswith("head."):  # rows are (patch row, patch column, channel), the prediction first
                new, kept = (x[name].unflatten(0, (old.patch_size**2, -1)) for x in (target, source))
                shared = min(old.out_channels, config.out_channels)
                new[:, :shared] = kept[:, :shared]
            elif not name.startswith("prototypes.") and not resized.get(name):
                target[name].copy_(source[name])

        tables = {name: source[f"prototypes.{index}.weight"] for index, name in enumerate(old.attributes)}
        for index, (name, values) in enumerate(config.attributes.items()):
            if name in tables:
                known = {value: row for row, value in enumerate(old.attributes[name])}
                rows = [known.get(value, -1) for value in values]
                target[f"prototypes.{index}.weight"].copy_(tables.pop(name)[[*rows, -1]])
        for dropped in tables.values():  # the model still needs the null that it was trained with
            target["time_mlp.2.bias"] += dropped[-1].cpu()
        return model
