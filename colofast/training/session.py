"""The steps that every `train_<model>` shares. `train_colodiff` shows them in order."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from accelerate import Accelerator

from colofast.data import LatentCache, default_cache_folder, hold_out, open_dataset
from colofast.data.cache import Encode, ReadDepth
from colofast.training.batches import Examples, Stream, torch_seed
from colofast.training.clips import EncodedClips, TrainingClips, encode_clips
from colofast.training.loop import fit
from colofast.training.recipe import Recipe
from colofast.training.run_folder import RunFolder, RunState
from colofast.training.trainer import Objective, Trainer

R = TypeVar("R", bound=Recipe)
# How many clips to make -> uint8 (clips, frames, height, width, 3), from the model as it is, with fixed seeds.
Preview = Callable[[int], np.ndarray]


class Session(Generic[R]):
    """One call of a `train` command. Making it checks the options, the output folder and the dataset.

    Then call `require_same` for each frozen part, `encode`, `settle`, build the model, and call `fit`.
    """

    def __init__(
        self,
        recipe: type[R],
        data: str | Path,
        output: str | Path,
        *,
        resume: bool = False,
        overwrite: bool = False,
        device: str | torch.device | None = None,
        cache: str | Path | None = None,
        progress: bool = True,
        **options: Any,
    ) -> None:
        self.run = RunFolder(output, resume=resume, overwrite=overwrite)
        self.recipe = recipe.for_run(self.run, options)
        self.dataset = open_dataset(data)
        self._training, self._held_out = hold_out(self.dataset.clips, self.recipe.holdout)
        # The trainer casts; accelerate's choice of precision would bind the process.
        self.accelerator = Accelerator(mixed_precision="no")
        self.device = torch.device(device or self.accelerator.device)
        self.state = self.run.resumed.state if self.run.resumed else RunState({}, {})
        self._cache = Path(cache or default_cache_folder())
        self._progress = progress and self.accelerator.is_main_process

    @property
    def resumed(self) -> Path | None:
        """The checkpoint to continue from, which is a model folder too."""
        return self.run.resumed.folder if self.run.resumed else None

    @property
    def fps(self) -> float:
        """The rate at which the model's frames play at their true speed."""
        return self.dataset.fps / self.recipe.frame_interval

    @property
    def encoder_dtype(self) -> torch.dtype:
        return torch.float16 if self.device.type == "cuda" and self.recipe.precision != "fp32" else torch.float32

    def require_same(self, option: str, digest: str, description: str) -> None:
        """Records a frozen part, such as ("vae", its digest, "the VAE x"), and refuses to resume with another."""
        if self.state.data.setdefault(option, digest) != digest:
            raise ValueError(
                f"{description} is not the one that {self.run.path} was trained with; "
                f"name that with --{option.replace('_', '-')}"
            )

    def encode(
        self, encode: Encode, encoder_id: str, height: int, width: int, frames: int, read_depth: ReadDepth | None = None
    ) -> TrainingClips:
        """The clips with `frames` frames or more, through the cache; `LatentCache` describes the other arguments."""
        cache = LatentCache(self._cache, encode, encoder_id, height, width, self.recipe.frame_interval, read_depth)
        with self.accelerator.main_process_first():
            clips = encode_clips(self.dataset, self._training, self._held_out, cache, frames, self._progress)
        if self.accelerator.is_main_process:
            clips.describe()
        record = clips.record()
        self.state.data = record | self.state.data
        if self.state.data["clips"] != record["clips"]:
            raise ValueError(
                f"the clips or labels in {self.dataset.root} are not those that {self.run.path} was trained on; "
                f"to train on these, start a new run with --init {self.run.path}"
            )
        self._clips = clips
        return clips

    def settle(self, **settled: Any) -> None:
        """Records what the recipe's open fields came to, and seeds the weights of the model that is built next."""
        self.recipe = replace(self.recipe, **settled)
        torch.manual_seed(torch_seed(self.recipe.seed, Stream.INITIAL_WEIGHTS))

    def fit(
        self, objective: Objective, examples: Callable[[EncodedClips], Examples], preview: Preview | None = None
    ) -> RunState:
        """Trains. `examples` is called on any part of the encoded clips, an empty one included."""
        self.state.recipe = asdict(self.recipe)
        trainer = Trainer(objective, self.recipe, self.accelerator, self.device)
        training, held_out = examples(self._clips.training), examples(self._clips.held_out)
        fit(trainer, training, held_out, self.run, self.state, progress=self._progress)
        return self.state


def given_fields(recipe: Recipe, names: tuple[str, ...]) -> Mapping[str, Any]:
    """Those of the named fields that are set, to put over a preset's or an initial model's configuration."""
    return {name: getattr(recipe, name) for name in names if getattr(recipe, name) is not None}
