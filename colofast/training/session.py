"""The steps that every `train_<model>` shares. `train_colodiff` shows them in order."""

import hashlib
import json
import logging
import math
import warnings
from collections.abc import Callable, Sized
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object

from colofast.data import Dataset, LatentCache, default_cache_folder, hold_out, open_dataset, weights_digest
from colofast.data.cache import Encode, ReadDepth
from colofast.data.dataset import open_listed
from colofast.data.earlier import list_as_before
from colofast.data.listing import Reading
from colofast.data.provenance import learnt_from
from colofast.models import Model
from colofast.options import Recipe, as_flag
from colofast.specs import ModelSpec
from colofast.store import SavedModel, as_record, inherited, load_model, save_model
from colofast.training.config_files import recipe_for
from colofast.training.examples.batches import Examples, SeedUse, torch_seed
from colofast.training.examples.clips import EncodedClips, TrainingClips, encode_clips
from colofast.training.examples.windows import BalancedExamples
from colofast.training.loop import fit
from colofast.training.processes import join_processes
from colofast.training.runs.board import Board, Preview
from colofast.training.runs.folder import RunFolder, RunState, keep_model
from colofast.training.trainer import Loss, Objective, Trainer

logger = logging.getLogger(__name__)


class Session:
    """One call of a `train` command. Making it checks the options, the output folder and the dataset.

    Then call `start`, `require_same` for each frozen part, `encode` and `settle`, build the model, and call `fit`.

    Args:
        spec: Of the model.
        data: The folder of clips.
        output: The run's folder.
        config: A TOML file of options, or the name of a shipped one.
        resume: Whether to continue from the run's last whole checkpoint.
        overwrite: Whether to replace the run that is there.
        device: By default a GPU where there is one.
        cache: Where encoded clips are kept.
        progress: Whether to show progress bars.
        **options: Those of the model's command, with underscores, and `height` and `width` for `--size`.
    """

    recipe: Any  # a `spec.options`

    def __init__(
        self,
        spec: ModelSpec,
        data: str | Path,
        output: str | Path,
        *,
        config: str | Path | None = None,
        resume: bool = False,
        overwrite: bool = False,
        device: str | torch.device | None = None,
        cache: str | Path | None = None,
        progress: bool = True,
        **options: Any,
    ) -> None:
        self.spec, self.run = spec, RunFolder(output, resume=resume, overwrite=overwrite)
        self.recipe = recipe_for(spec, self.run, options, config)
        self.dataset = _open_data(data, self.recipe)
        clips = self.dataset.clips
        if self.recipe.reads_as_before and self.recipe.holdout is not None:  # which then overrode the splits
            clips = tuple(replace(clip, split="train") for clip in clips)
        self._training, self._held_out = hold_out(clips, self.recipe.holdout)
        self._check_patience(self._held_out)
        self.accelerator, self.device = join_processes(device)
        self.recipe.clips_per_pass(self.accelerator.num_processes)
        self.state = self.run.resumed.state if self.run.resumed else RunState({}, {})
        if len(set(gather_object([self.state.step]))) > 1:
            raise ValueError(f"the machines find different checkpoints in {output}; put it on a disk that they share")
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

    def start(self, **parts: Any) -> SavedModel | None:
        """The checkpoint to resume, or else the model of `init`. `parts` are as for `load_model`."""
        source, importer = self.resumed or self.recipe.init, None if self.resumed else self.spec.importer
        importing = {name: getattr(self.recipe, name) for name in importer.options} if importer else {}
        if not source and (unused := [name for name, value in importing.items() if value is not None]):
            raise ValueError(f"{as_flag(unused[0])} describes the file of --init; give that too, or leave it out")
        return load_model(source, self.spec.name, importing=importing, **parts) if source else None

    def first_config(self, start: SavedModel | None, **for_preset: Any) -> Any:
        """That of the model to start from, or else the preset's."""
        config = self.spec.config
        return start.model.config if start else config.preset(self.recipe.preset or config.DEFAULT_PRESET, **for_preset)

    def keep(self, option: str, source: str, check: Callable[[str], object]) -> str:
        """The name under which a frozen model that colofast trained will go on having its present weights.

        `check` takes `source`, and raises if the model will not do.
        """
        if Path(source).expanduser().resolve() == self.run.path.resolve():
            raise ValueError(f"{source} holds the {option}, which the model will need; train into another folder")
        with self.accelerator.main_process_first():
            return keep_model(source, check)

    def require_same(self, option: str, digest: str, description: str) -> None:
        """Records a frozen part, such as ("vae", its digest, "the VAE x"), and refuses to resume with another."""
        if self.state.data.setdefault(option, digest) != digest:
            raise ValueError(
                f"{description} is not the one that {self.run.path} was trained with; name that with {as_flag(option)}"
            )

    def encode(
        self,
        encode: Encode,
        encoder_id: str,
        height: int,
        width: int,
        frames: int,
        read_depth: ReadDepth | None = None,
        chunk_frames: int | None = None,
    ) -> TrainingClips:
        """The clips with `frames` frames or more, through the cache; `LatentCache` describes the other arguments."""
        recipe, dataset = self.recipe, self.dataset
        self._warn_of_framing(height, width)
        framing = dataset.framing(height, width, recipe.frame_interval, recipe.clean, recipe.crop, recipe.screen)
        framing = replace(framing, scenes=framing.scenes and not recipe.reads_as_before)
        cache = LatentCache(self._cache, encode, encoder_id, framing, read_depth, chunk_frames)
        clips = encode_clips(dataset, self._training, self._held_out, cache, frames, self.accelerator, self._progress)
        self._check_patience(clips.held_out)
        clips.describe()
        record = clips.record()
        self.state.data = record | self.state.data
        if self.state.data["clips"] != record["clips"]:
            raise ValueError(
                f"the clips or labels in {self.dataset.root} are not those that {self.run.path} was trained on; "
                f"to train on these, start a new run with --init {self.run.path}"
            )
        self._clips, self.recipe = clips, replace(recipe, height=height, width=width, frames=frames)
        return clips

    def settle(self, config: Any, **settled: Any) -> None:
        """Records what the recipe's open fields came to, and seeds the weights of the model that is built next."""
        settled |= {name: getattr(config, name) for name in self.recipe.MODEL_OPTIONS}
        self.recipe = replace(self.recipe, **settled)
        torch.manual_seed(torch_seed(self.recipe.seed, SeedUse.INITIAL_WEIGHTS))

    def fit(
        self,
        model: Model,
        loss: Loss,
        examples: Callable[[EncodedClips], Examples],
        preview: Preview | None = None,
        wrapped: torch.nn.Module | None = None,
        **parts: Any,
    ) -> RunState:
        """Trains and saves `model`.

        Args:
            model: It is saved as an adapter if it has a base.
            loss: Takes the model, or `wrapped` if that is given, and a batch.
            examples: Is called on any part of the encoded clips, an empty one included.
            preview: Makes TensorBoard's clips.
            wrapped: A module around `model`, whose `forward` is the one to train through.
            **parts: The name of each frozen part.
        """
        save = partial(save_model, model=model, fps=self.fps, overwrite=True, adapter=bool(model.base), **parts)
        clips, held_out = self._clips.training, examples(self._clips.held_out)
        training = BalancedExamples(clips, examples) if self.recipe.balance else examples(clips)
        if self.recipe.epochs:
            steps = math.ceil(self.recipe.epochs * len(training) / self.recipe.batch_size)
            logger.info("%g epochs are %d steps", self.recipe.epochs, steps)
            self.recipe = replace(self.recipe, steps=max(steps, self.state.step), epochs=None)
        self.state.recipe = asdict(self.recipe)
        if not self.run.resumed:
            own = learnt_from(self.dataset, [clip for clip, _ in self._clips.training])
            self.state.data["learnt"] = as_record(own | inherited(self.state.recipe))
        if not self.recipe.reads_as_before:
            self.state.data |= {
                "path": str((self.dataset.opened or self.dataset.root).absolute()),
                "reading": self._reading(),
            }
        trainer = Trainer(
            Objective(model if wrapped is None else wrapped, loss, save), self.recipe, self.accelerator, self.device
        )
        is_main = self.accelerator.is_main_process
        board = Board.if_installed(self.run.board, self.state.step, self.fps, preview) if is_main else None
        fit(trainer, training, held_out, self.run, self.state, board=board, progress=self._progress)
        return self.state

    def _reading(self) -> dict[str, Any]:
        """What `generate` and `evaluate` need to see the data as this run does."""
        own = {name: getattr(self.recipe, name) for name in ("holdout", "frame_interval", "crop", "clean", "screen")}
        opened = self.dataset.reading
        own |= {name: getattr(opened, name) for name in ("layout", "attributes", "patient", "stills")}
        return own | {
            "labels": opened.labels and str(Path(opened.labels).absolute()),
            "prepared": self.dataset.is_clean,
        }

    def _check_patience(self, held_out: Sized) -> None:
        if self.recipe.patience and not held_out:
            raise ValueError("stopping early needs held-out clips, and there are none; use --holdout or --patience 0")

    def _warn_of_framing(self, height: int, width: int) -> None:
        prepared = self.dataset.description.get("prepared", {})
        if height > prepared.get("height", height) or width > prepared.get("width", width):
            size = f"{prepared['width']}x{prepared['height']}"
            message = f"the clips were prepared at {size}, and are enlarged; prepare them with --size {width}x{height}"
            warnings.warn(message, stacklevel=4)
        if self.recipe.reads_as_before and not self.dataset.description.get("synthetic"):
            lacks = "screening" if "clean" in self.state.recipe or self.dataset.is_clean else "cropping"
            warnings.warn(
                f"{self.run.path} began without {lacks} and goes on so, with any face or text in its frames, and with "
                "the groups and classes that it had; start a new run for a model that you will share",
                stacklevel=4,
            )


def _open_data(data: str | Path, recipe: Recipe) -> Dataset:
    opening = recipe.for_opening()
    if recipe.reads_as_before:
        return open_listed(data, Reading(opening["labels"], recipe.layout, opening["attributes"]), list_as_before)
    return open_dataset(data, **opening, stills=recipe.frames == 1)


def part_digest(part: Any) -> str:
    """Of a frozen part's weights, and the settings that they do not show. Its name and place do not matter."""
    return hashlib.sha256(json.dumps([weights_digest(part), part.settings]).encode()).hexdigest()
