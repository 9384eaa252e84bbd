"""A model's weights wherever they are: saved by colofast, published, or in another project's checkpoint file."""

import warnings
from dataclasses import replace
from pathlib import Path

from colofast.data.dataset import DEFAULT_FPS
from colofast.models import DEFAULT_VAE, ColoDiff, EndoGen, VQTokenizer
from colofast.models.checkpoints import first_line, read_weights
from colofast.pipelines.download import cached_checkpoint
from colofast.pipelines.sources import BUILT_IN, Release, built_in, is_checkpoint_file, model_folder
from colofast.pipelines.storage import CONFIG_FILE, WEIGHTS_FILE, SavedModel, kind_name, load_model

DEFAULT_TOKENIZER, _TOKENIZER_FILE = "FoundationVision/LlamaGen", "vq_ds16_c2i.pt"


def is_imported(source: str | Path) -> bool:
    """Whether `source` leads to a checkpoint file rather than to a model folder."""
    return isinstance(built_in(source), Release) or is_checkpoint_file(source)


def open_model(source: str | Path, expected: str | None = None, num_heads: int | None = None) -> SavedModel:
    """A built-in name, a run, a model folder, a Hub id or a checkpoint file, in fp32 on the CPU.

    `expected` is the only class that will do. `num_heads` is for Latte's and Endora's files, which do not store it.
    """
    if not is_imported(source):
        return load_model(model_folder(source), expected)
    release = built_in(source)
    path = cached_checkpoint(release.url) if isinstance(release, Release) else Path(source).expanduser()
    if path.name == WEIGHTS_FILE and path.with_name(CONFIG_FILE).exists():
        raise ValueError(f"{source} is part of a model folder; name the folder, {path.parent}")
    saved = _import(path, expected, num_heads)
    if expected not in (None, found := kind_name(saved.model)):
        raise ValueError(f"{source} holds a model of class {found}, and this needs {expected}")
    return saved


def load_tokenizer(name: str | Path = DEFAULT_TOKENIZER) -> VQTokenizer:
    """From a folder that `colofast train tokenizer` wrote, a Hub id or a LlamaGen file, in fp32 on the CPU."""
    try:
        return open_model(_published_tokenizer() if name == DEFAULT_TOKENIZER else name, "VQTokenizer").model
    except ValueError as error:
        raise ValueError(
            f"cannot load the tokenizer {name}: {error}. --tokenizer names another, such as a copy of LlamaGen's "
            f"{_TOKENIZER_FILE} or a folder from `colofast train tokenizer`"
        ) from error


def _published_tokenizer() -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(DEFAULT_TOKENIZER, _TOKENIZER_FILE))
    except Exception as error:  # the Hub's errors share no base class
        raise ValueError(f"it could not be downloaded: {first_line(error)}") from error


def _import(path: Path, expected: str | None, num_heads: int | None) -> SavedModel:
    weights = read_weights(path, preferred=("model", "module", "state_dict", "ema"))
    try:
        if "tok_embeddings.weight" in weights:
            return SavedModel(_with_class_names(EndoGen.from_released(weights), path), DEFAULT_TOKENIZER, DEFAULT_FPS)
        if "quantize.embedding.weight" in weights:
            return SavedModel(VQTokenizer.from_released(weights), "", 0.0)
        if expected not in (None, "ColoDiff"):
            raise ValueError(f"it holds no {expected}; `colofast convert` imports a Latte or Endora checkpoint")
    except ValueError as error:
        raise ValueError(f"cannot import {path}: {error}") from error
    del weights  # Latte's averaged weights come first, so it is read again
    return SavedModel(ColoDiff.from_checkpoint(path, num_heads), DEFAULT_VAE, DEFAULT_FPS)


def _with_class_names(model: EndoGen, path: Path) -> EndoGen:
    """A published file is known by its name, wherever it is."""
    for release in BUILT_IN.values():
        if isinstance(release, Release) and release.file_name == path.name:
            if model.config.null_labels == [len(release.classes)]:
                model.config = replace(model.config, attributes={"label": release.classes})
            else:
                message = f"{path} does not have the {len(release.classes)} published classes, so its own are numbered"
                warnings.warn(message, stacklevel=2)
    return model
