"""Which extra brings each library that the plain install leaves out."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

_MODELS = ("diffusers", "transformers", "huggingface_hub")
_DATA = ("cv2", "rapidocr", "onnxruntime", "python_calamine")
EXTRAS = {  # the smaller ones first, since a message names the first that will do
    "models": _MODELS,
    "data": _DATA,
    "train": ("accelerate", "tensorboard", *_MODELS, *_DATA),
    "evaluate": ("cdfvd", "torch_fidelity", "torchmetrics", "torchvision", *_MODELS, *_DATA),
}


class MissingExtra(ImportError):
    """Its message gives the line to run."""


def pip_line(extra: str) -> str:
    return f'pip install "colofast[{extra}]"'


def missing_libraries(extra: str) -> list[str]:
    """Imports nothing, so it does not see their versions."""
    return [library for library in EXTRAS[extra] if not find_spec(library)]


def require(extra: str) -> None:
    """For a job that would otherwise find out late."""
    if missing := missing_libraries(extra):
        raise MissingExtra(f"this needs {missing[0]}; run: {pip_line(extra)}")


@contextmanager
def naming_extras(advice: str = "") -> Iterator[None]:
    """Explains a failed import of one of those libraries, which is absent or too old. `advice` ends the message."""
    try:
        yield
    except ImportError as error:
        library = (error.name or "").partition(".")[0]
        for extra, libraries in EXTRAS.items():
            if library in libraries:
                needed = library if library in missing_libraries(extra) else f"a newer {library}"
                raise MissingExtra(f"this needs {needed}; run: {pip_line(extra)}{advice}") from error
        raise
