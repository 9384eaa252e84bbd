"""Published checkpoints, fetched once into PyTorch's cache."""

import logging
import shutil
import zipfile
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

import torch
from tqdm.auto import tqdm

from colofast.files import staged
from colofast.models.checkpoints import first_line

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
            bar = tqdm.wrapattr(response, "read", response.length, desc=path.name, leave=False, disable=None)
            with bar as source, temporary.open("wb") as file:
                shutil.copyfileobj(source, file, 2**20)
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
