"""Which device to use when none is named, and which half precision suits it."""

import re
import warnings

import torch


def default_device() -> torch.device:
    """The GPU, if there is one that this build of torch has kernels for, and otherwise the CPU.

    A Mac gets its CPU, where the C++ kernels run. Its GPU is used only when asked for, as "mps".

    Example:
        >>> default_device().type in ("cpu", "cuda")
        True
    """
    if torch.cuda.is_available():
        obstacle = _obstacle(torch.device("cuda"))
        if obstacle is None:
            return torch.device("cuda")
        warnings.warn(f"using the CPU: {obstacle}", stacklevel=1)
    return torch.device("cpu")


def half_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where a GPU has it natively, and otherwise float16. Imitated, it misses torch's fast attention.

    Args:
        device: Where the work will run.
    """
    if device.type != "cuda":
        return torch.float16
    with torch.cuda.device(device):
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def check_device(device: torch.device) -> None:
    """Raise if `device` is a GPU that torch cannot run on."""
    if device.type == "cuda" and (obstacle := _obstacle(device)):
        raise ValueError(f"cannot use {device}: {obstacle}")


def _obstacle(gpu: torch.device) -> str | None:
    if not torch.cuda.is_available():
        return "PyTorch finds no CUDA device"
    # ROCm names its targets otherwise, and torch does not check those either.
    targets = re.findall(r"(sm|compute)_(\d+)([af]?)", " ".join(torch.cuda.get_arch_list()))
    major, minor = torch.cuda.get_device_capability(gpu)
    if not targets or any(_runs_on(10 * major + minor, kind, int(number), suffix) for kind, number, suffix in targets):
        return None
    return (
        f"PyTorch {torch.__version__} is built for {', '.join(torch.cuda.get_arch_list())}, and the "
        f"{torch.cuda.get_device_name(gpu)} is sm_{major}{minor}; install a build of PyTorch that supports it"
    )


def _runs_on(card: int, kind: str, target: int, suffix: str) -> bool:
    """Machine code ("sm") serves later cards of its generation, and PTX ("compute") all later cards.

    The suffix "f" ties either to its generation, and "a" to one architecture.
    """
    if suffix == "a":
        return card == target
    return card >= target and (card // 10 == target // 10 or (kind == "compute" and not suffix))
