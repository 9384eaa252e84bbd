"""Published checkpoints, fetched once into PyTorch's cache."""

import logging
import zipfile
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

import torch

from colofast.files import staged
from colofast.models.checkpoints import first_line
from colofast.progress import progress_bar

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
