"""Backbones that need no download: small ResNets, trained on half of the real patients."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from colofast.data import fit_frame
from colofast.evaluation.classifier import train_classifier
from colofast.evaluation.clips import ClipSet, stored
from colofast.evaluation.learning import Arrays
from colofast.evaluation.networks import Network, other_network
from colofast.evaluation.scores import halves
from colofast.options.evaluation import PRESETS, EvaluationOptions
from colofast.progress import progress_bar

_PRESET = PRESETS["tiny"]
_FEWEST_FRAMES = 3  # two frames shuffled are only a clip played backwards


@dataclass
class _EveryOtherShuffled:
    """Each clip twice: as it is, then with its frames in a new order at each reading."""

    clips: Arrays
    rng: np.random.Generator

    def __len__(self) -> int:
        return 2 * len(self.clips)

    def __getitem__(self, index: int) -> np.ndarray:
        clip = self.clips[index // 2]
        return self.rng.permutation(clip) if index % 2 else clip


def small_network(
    clips: ClipSet, settings: EvaluationOptions, device: torch.device, *, per_frame: bool, progress: bool = False
) -> Network:
    """Learns the clips' classes. For video it also learns whether frames are in order, or it could ignore motion.

    A network tells the clips that it was trained on from all others, so only the other half can be scored with it.
    """
    steps, seed = settings.steps or _PRESET.steps, settings.seed
    clips = clips.among(clips.rows[number] for number in halves(clips.rows, seed)[1]).shrunk(_PRESET.longest_side)
    frames, height, width = clips.shape
    classes = [json.dumps(row.labels, sort_keys=True) for row in clips.rows]
    if per_frame and len(set(classes)) < 2:
        raise ValueError("the small frame network needs several real patients and two classes; name another network")
    if not per_frame and (frames < _FEWEST_FRAMES or not classes):
        raise ValueError(
            f"the small video network needs two real patients, and clips of {_FEWEST_FRAMES} frames or more"
        )

    name = "small ResNet" if per_frame else "small 3D ResNet"
    arrays = (frame[None] for clip in clips for frame in clip) if per_frame else clips
    with progress_bar(f"Training the {name}", steps, show=progress) as step, stored(arrays) as store:
        examples: Arrays = store if per_frame else _EveryOtherShuffled(store, np.random.default_rng(seed))
        variants: Sequence[dict[str, str]] = [{}] * frames if per_frame else [{"order": "kept"}, {"order": "shuffled"}]
        labels = [{"class": value} | variant for value in classes for variant in variants]
        model = train_classifier(examples, labels, steps=steps, seed=seed, device=device, on_step=step)

    def embed(clip: np.ndarray) -> tuple[Tensor, Tensor | None]:
        clip = np.stack([fit_frame(frame, height, width) for frame in clip])
        features, logits = model(clip[:, None] if per_frame else clip[None])
        return features, logits[0] if per_frame else None

    trained_on = frozenset(row.video for row in clips.rows)
    return replace(other_network(name, embed, per_frame=per_frame), trained_on=trained_on)
