"""A saved DepthPilot: the whole model, or an adapter that names the base whose UNet it needs."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import torch

from colofast.data.dataset import DEFAULT_FPS
from colofast.models import DepthPilot, DepthPilotConfig, FrameCodec
from colofast.models.checkpoints import load_weights
from colofast.models.depthpilot import Base
from colofast.models.image_encoder import ImageEncoder
from colofast.models.pretrained import recorded_name
from colofast.models.temporal_codec import TemporalCodec
from colofast.pipelines.sources import model_folder
from colofast.pipelines.storage import (
    CONFIG_FILE,
    read_description,
    read_folder_weights,
    reading_description,
    write_folder,
)

SVD_FPS = 7.0


@dataclass(frozen=True)
class FrozenParts:
    """Folders or Hub ids. A part with no name of its own is that of the SVD pipeline."""

    svd: str | None = None
    vae: str | None = None
    image_encoder: str | None = None

    def __post_init__(self) -> None:
        if not self.svd and not (self.vae and self.image_encoder):
            raise ValueError("it names no VAE and image encoder, nor an SVD pipeline to take them from")

    @classmethod
    def of(cls, codec: FrameCodec, encoder: ImageEncoder) -> Self:
        vae_in_svd = isinstance(codec, TemporalCodec)
        svd = codec.name if vae_in_svd else encoder.name if encoder.in_svd else None
        return cls(svd, None if vae_in_svd else codec.name, None if encoder.in_svd else encoder.name)

    def replaced(self, **names: str | Path | None) -> Self:
        return replace(self, **{part: str(name) for part, name in names.items() if name})

    def load(self) -> tuple[FrameCodec, ImageEncoder]:
        codec = FrameCodec.load(self.vae) if self.vae else TemporalCodec.load(str(self.svd))
        return codec, ImageEncoder.load(self.image_encoder or str(self.svd), in_svd=not self.image_encoder)


class SavedDepthPilot(NamedTuple):
    model: DepthPilot
    parts: FrozenParts
    fps: float = DEFAULT_FPS


def check_not_base(folder: str | Path, base: Base) -> None:
    if Path(folder).resolve() == Path(base.name):
        raise ValueError(f"{folder} is the base, which the adapter needs; save the adapter in another folder")


def save_depthpilot(folder: str | Path, saved: SavedDepthPilot, adapter: bool = False, overwrite: bool = False) -> None:
    model, weights = saved.model, saved.model.state_dict()
    with torch.device("meta"):
        if foreign := sorted(weights.keys() ^ DepthPilot(model.config).state_dict().keys()):
            raise ValueError(f"the model would not load again because of {foreign[0]}; merge or remove LoRA first")
    fields = {"pipeline_class": "DepthPilotPipeline", "model_class": "DepthPilot", "model": asdict(model.config)}
    fields |= {**asdict(saved.parts), "fps": saved.fps}  # type: ignore[dict-item]
    if adapter:
        if model.base is None:
            raise ValueError("this model was not built on a base, so an adapter would name none; save it whole")
        if model.unet_digest() != model.base.digest:
            raise ValueError(f"the UNet is no longer that of {model.base.name}: it was trained or cast; save it whole")
        check_not_base(folder, model.base)
        fields["base"], weights = model.base._asdict(), model.adapter_state()
    write_folder(folder, fields, weights, overwrite)


def open_base(name: str | Path) -> SavedDepthPilot:
    """What an adapter can be built on: an SVD pipeline, or a whole saved DepthPilot such as a first stage."""
    folder = model_folder(name)
    if not (folder / CONFIG_FILE).exists():
        source = folder if Path(name).expanduser().is_dir() else name
        model = DepthPilot.from_svd(source, pda=False, asd=False)
        return SavedDepthPilot(model, FrozenParts(recorded_name(source)), SVD_FPS)
    if "base" in read_description(folder, "DepthPilot"):
        raise ValueError(f"{name} is an adapter, and a base is a whole model; to train it further, use --init")
    saved = load_depthpilot(folder)
    saved.model.base = Base(recorded_name(Path(name).expanduser()), saved.model.unet_digest())
    return saved


def load_depthpilot(folder: str | Path, base: str | Path | None = None) -> SavedDepthPilot:
    """The model in fp32 on the CPU. `base` stands in for the recorded base, or for the recorded SVD pipeline."""
    fields = read_description(folder, "DepthPilot")
    with reading_description(folder):
        config, fps = DepthPilotConfig(**fields["model"]), float(fields["fps"])
        parts = FrozenParts(fields["svd"], fields["vae"], fields["image_encoder"])
        recorded = Base(**fields["base"]) if "base" in fields else None
        with torch.device("meta"):
            model = DepthPilot(config)
    weights = read_folder_weights(folder)
    if recorded:
        del model.unet
    try:
        load_weights(model, weights)
    except ValueError as error:
        raise ValueError(f"the weights in {folder} do not fit its {CONFIG_FILE}: {error}") from error
    if recorded:
        found = _open_recorded_base(folder, recorded, base)
        model.unet, model.base = found.model.unet, found.model.base
        parts = parts.replaced(svd=found.parts.svd if parts.svd == recorded.name else None)
    elif base and not parts.svd:
        raise ValueError(f"{folder} is a whole model that takes nothing from a base; leave out --base")
    else:
        parts = parts.replaced(svd=base)
    return SavedDepthPilot(model, parts, fps)


def _open_recorded_base(folder: str | Path, recorded: Base, given: str | Path | None) -> SavedDepthPilot:
    try:
        found = open_base(given or recorded.name)
    except ValueError as error:
        raise ValueError(f"{folder} is an adapter, and needs its base, which --base can name: {error}") from error
    if found.model.unet_digest() != recorded.digest:
        raise ValueError(
            f"{folder} is an adapter for another base: the UNet in {given or recorded.name} does not have the weights "
            f"that {recorded.name} had when the adapter was trained; name a copy of those with --base"
        )
    return found
