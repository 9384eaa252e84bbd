"""What stands in for cuSOLVER."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock


@contextmanager
def pinv_on_the_cpu() -> Iterator[None]:
    """Lets a KAN be initialised on the null GPU, where a model of any size is built at once and takes no memory."""
    import torch

    pinv = torch.linalg.pinv
    with mock.patch("torch.linalg.pinv", lambda matrices: pinv(matrices.cpu()).to(matrices.device)):
        yield
