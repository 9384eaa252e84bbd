"""The pretrained networks that scores are taken on. Each comes from its own library, imported only when asked for."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from colofast.evaluation.clips import PAPERS_FRAMES
from colofast.evaluation.learning import to_pixels
from colofast.extras import naming_extras
from colofast.models.base import first_line, load_weights, read_weights
from colofast.models.pretrained import load_part

I3D_SHA256 = "bec6519f66ea534e953026b4ae2c65553c17bf105611c746d904657e5860a5e2"  # StyleGAN-V's i3d_torchscript.pt
_VIDEO_SIDE = 224
_LPIPS_SMALLEST_SIDE = 32  # AlexNet's poolings leave nothing of a smaller frame

# One uint8 (F, H, W, 3) clip to its features and, where there is a classifier, logits: a row a frame, or one row.
Embed = Callable[[np.ndarray], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class Network:
    """Only a paper's own network gives its scores the paper's names."""

    name: str
    embed: Embed
    per_frame: bool
    distance_name: str
    logits_name: str = ""
    perceptual_distance: Callable[[np.ndarray, np.ndarray], float] | None = None  # LPIPS between two clips
    trained_on: frozenset[str] = frozenset()  # real clips, which its scores leave out


def other_network(name: str, embed: Embed, *, per_frame: bool) -> Network:
    distance_name = f"Fréchet {'frame' if per_frame else 'video'} distance ({name})"
    return Network(name, embed, per_frame, distance_name, f"Classifier score ({name})")


def inception(device: torch.device) -> Network:
    """FID and IS on torch-fidelity's Inception-v3, and LPIPS on torchmetrics' AlexNet. Both download their weights."""
    advice = ", or name another network with --frame-network"
    with naming_extras(advice):
        from torch_fidelity import FeatureExtractorInceptionV3
        from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity
    try:
        model = FeatureExtractorInceptionV3("inception-v3-compat", ["2048", "logits_unbiased"]).to(device)
        lpips = LearnedPerceptualImagePatchSimilarity("alex").net.to(device)
    except OSError as error:
        raise ValueError(f"cannot download Inception-v3 and AlexNet: {error}; try again online{advice}") from error

    def embed(clip: np.ndarray) -> tuple[Tensor, Tensor]:
        features, logits = model(torch.tensor(clip, device=device).permute(0, 3, 1, 2).contiguous())
        return features, logits

    def distance(first: np.ndarray, second: np.ndarray) -> float:
        size = [max(side, _LPIPS_SMALLEST_SIDE) for side in first.shape[1:3]]
        return float(lpips(*(F.interpolate(to_pixels(clip, device), size) for clip in (first, second))).mean())

    return Network("Inception-v3, 2015 weights", embed, True, "FID", "IS", distance)


def i3d(path: str | Path, device: torch.device) -> Network:
    """FVD, if the file is StyleGAN-V's. TorchScript can run code, so this opens only what the user names."""
    with Path(path).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    try:
        model = torch.jit.load(str(path), map_location=device).eval()
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{path} is not TorchScript; name StyleGAN-V's i3d_torchscript.pt") from error

    def embed(clip: np.ndarray) -> tuple[Tensor, None]:
        pixels = to_pixels(clip[:PAPERS_FRAMES], device)
        size = [-(-side * _VIDEO_SIDE // min(pixels.shape[2:])) for side in pixels.shape[2:]]
        top, left = ((side - _VIDEO_SIDE) // 2 for side in size)
        pixels = F.interpolate(pixels, size, mode="bilinear")[..., top : top + _VIDEO_SIDE, left : left + _VIDEO_SIDE]
        try:
            return model(_as_video(pixels), rescale=False, resize=False, return_features=True), None
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ValueError(f"{path} cannot be called as StyleGAN-V's I3D is: {first_line(error)}") from error

    if digest == I3D_SHA256:
        return Network("I3D, Kinetics-400", embed, False, "FVD")
    return other_network(f"a file with SHA-256 {digest[:12]}", embed, per_frame=False)


def videomae(path: str | Path, device: torch.device) -> Network:
    """CD-FVD on cd-fvd's VideoMAE-v2 ViT-g. Its 174-class head must fit too, which only SSv2's weights do."""
    with naming_extras():
        from cdfvd.third_party.VideoMAEv2.videomaev2_finetune import vit_giant_patch14_224
    weights = read_weights(path, ("model", "module"))  # the library's own loader downloads, and unpickles
    model = vit_giant_patch14_224(num_classes=174, all_frames=PAPERS_FRAMES, use_mean_pooling=True)
    try:
        load_weights(model, weights)
    except ValueError as error:
        raise ValueError(f"{path} is not vit_g_hybrid_pt_1200e_ssv2_ft.pth: {error}") from error
    model.to(device).eval()

    def embed(clip: np.ndarray) -> tuple[Tensor, None]:
        pixels = F.interpolate((to_pixels(clip[:PAPERS_FRAMES], device) + 1) / 2, _VIDEO_SIDE, mode="bilinear")
        return model.forward_features(_as_video(pixels)), None

    return Network("VideoMAE-v2 ViT-g, SSv2", embed, False, "CD-FVD")


def from_transformers(name: str, device: torch.device, *, per_frame: bool) -> Network:
    """An image or video model with its own preprocessing. Features are its pooled output, else its mean token."""
    with naming_extras():
        import transformers
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the network {name}: {first_line(error)}") from error
    if hasattr(config, "num_frames") == per_frame:
        kind, option = ("a video", "video") if per_frame else ("an image", "frame")
        raise ValueError(f"{name} is {kind} model; give it to --{option}-network")
    architecture = (config.architectures or [""])[0]
    classifies = architecture.endswith("Classification") and hasattr(transformers, architecture)
    loader = getattr(transformers, architecture) if classifies else transformers.AutoModel
    model = load_part(loader, name, "", "network", trust_remote_code=False).to(device)
    outputs = []
    model.base_model.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))

    def embed(clip: np.ndarray) -> tuple[Tensor, Tensor | None]:
        if not per_frame and len(clip) < config.num_frames:
            raise ValueError(f"{name} takes clips of {config.num_frames} frames, and these have {len(clip)}")
        images = list(clip) if per_frame else [list(clip[: config.num_frames])]
        result = model(**processor(images, return_tensors="pt", input_data_format="channels_last").to(device))
        base = outputs.pop()
        pooled = base.get("pooler_output")
        features = base.last_hidden_state.mean(1) if pooled is None else pooled
        return features.flatten(1), result.logits if classifies and per_frame else None

    return other_network(f"a local {config.model_type}" if Path(name).is_dir() else name, embed, per_frame=per_frame)


def _as_video(frames: Tensor) -> Tensor:
    """(F, 3, H, W) to (1, 3, F, H, W)."""
    return frames.transpose(0, 1)[None].contiguous()
