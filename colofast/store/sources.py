"""Where a model's name leads: a built-in model, a folder, a checkpoint file or the Hub."""

import logging
import zipfile
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

import torch

from colofast.files import staged
from colofast.models.base import first_line
from colofast.progress import progress_bar
from colofast.specs import BUILT_IN, Release
from colofast.store.folders import CONFIG_FILE, PARTS_FOLDER, WEIGHTS_FILE

_FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 30  # of silence, not of the whole download


def cached_checkpoint(url: str) -> Path:
    """The file under `$TORCH_HOME/hub/checkpoints`. It gets there only once it is whole and its checksums hold."""
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if path.is_file():
        return path
    logger.info("Downloading %s to %s", url, path)
    try:
        with urlopen(url, timeout=_TIMEOUT_SECONDS) as response, staged(path, overwrite=True) as temporary:
            mebibytes = -(-response.length // 2**20) if response.length else None
            with progress_bar(f"{path.name}, MiB", mebibytes, lasting=False) as advance, temporary.open("wb") as file:
                while chunk := response.read(2**20):
                    file.write(chunk)
                    advance()
            if response.length:  # what is still to come; a connection that ends early raises nothing
                raise ValueError(f"the connection ended {response.length} bytes early")
            with zipfile.ZipFile(temporary) as archive:
                if damaged := archive.testzip():
                    raise ValueError(f"its part {damaged} fails its checksum")
    except (OSError, HTTPException, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"cannot download {url}: {first_line(error)}; try again, or fetch it yourself and put it at {path}"
        ) from error
    return path


def built_in(name: str | Path) -> Path | Release | None:
    """A user's own model of the same name comes first."""
    is_own = isinstance(name, Path) or Path(name, CONFIG_FILE).exists()
    return None if is_own else BUILT_IN.get(str(name))


def public_name(name: str | Path, otherwise: str) -> str:
    """A Hub id or a built-in name as it is. Any part of a path can name people and places."""
    path = Path(name).expanduser()
    is_local = not built_in(name) and (
        isinstance(name, Path) or path.exists() or len(path.parts) != 2 or path.is_absolute()
    )
    return otherwise if is_local else str(name)


def is_imported(source: str | Path) -> bool:
    """Whether `source` is a checkpoint file. It goes by the suffix too, so that a mistyped name is no Hub id."""
    path = Path(source).expanduser()
    is_file = path.is_file() or (path.suffix.lower() in _FILE_SUFFIXES and not path.is_dir())
    return is_file or isinstance(built_in(source), Release)


def checkpoint_file(source: str | Path) -> Path | None:
    """The file that `source` is, downloaded first if it is a published one."""
    release, path = built_in(source), Path(source).expanduser()
    if isinstance(release, Release):
        return cached_checkpoint(release.url)
    if path.name == WEIGHTS_FILE and path.with_name(CONFIG_FILE).exists():
        raise ValueError(f"{source} is part of a model folder; name the folder, {path.parent}")
    return path if is_imported(source) else None


def model_folder(name: str | Path) -> Path:
    """The folder that holds a saved model, downloaded first if `name` is a Hub id."""
    if isinstance(known := built_in(name), Path):
        return known
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        raise ValueError(f"{name} is a file, not a model folder; `colofast convert` imports a checkpoint")
    # A mistyped local path is not sent to the Hub: an id is owner/name, where owner is no folder here.
    if isinstance(name, Path) or len(path.parts) != 2 or path.parent.exists():
        raise ValueError(
            f"there is no model folder {name}; give a folder that `colofast train` wrote, a Hub id, "
            f"or one of {', '.join(BUILT_IN)}"
        )
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[CONFIG_FILE, WEIGHTS_FILE, f"{PARTS_FOLDER}/*"]))
    except Exception as error:  # the Hub's errors share no base class
        raise ValueError(f"{name} is no folder here, and cannot be downloaded: {first_line(error)}") from error
