"""Which extra brings each library that the plain install leaves out."""

from collections.abc import Iterator
from contextlib import contextmanager

_EXTRAS = {
    "models": ("diffusers", "transformers", "huggingface_hub"),
    "data": ("cv2", "rapidocr", "onnxruntime", "python_calamine"),
    "train": ("accelerate", "tensorboard"),
    "evaluate": ("cdfvd", "torch_fidelity", "torchmetrics", "torchvision"),
}


class MissingExtra(ImportError):
    """Its message gives the line to run."""


@contextmanager
def naming_extras() -> Iterator[None]:
    """Explains a failed import of one of those libraries, which is absent or too old."""
    try:
        yield
    except ImportError as error:
        library = (error.name or "").partition(".")[0]
        for extra, libraries in _EXTRAS.items():
            if library in libraries:
                needed = (
                    library
                    if error.name == library and isinstance(error, ModuleNotFoundError)
                    else f"a newer {library}"
                )
                raise MissingExtra(f'this needs {needed}; run: pip install "colofast[{extra}]"') from error
        raise
