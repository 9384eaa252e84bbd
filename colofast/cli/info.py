"""`colofast info`."""

import platform
from importlib import metadata

from colofast import __version__
from colofast.cli.terminal import printable
from colofast.extras import EXTRAS, missing_libraries, pip_line

_PACKAGES = ("torch", "triton", "diffusers", "accelerate", "av", "flash-attn", "xformers")
# Where this release's tests have run each back end.
_TESTED_ON = {
    "torch": "tested on a CPU",
    "triton": "interpreted and compiled, but never run on a GPU",
    "native": "tested on a CPU",
    "flash-attn": "never run on a GPU",
    "xformers": "never run on a GPU",
}


def info() -> None:
    """Show versions, extras, devices, and which back ends work here or why they do not."""
    sections = {"Versions": _versions(), "Extras": _extras(), "Devices": _devices(), "Back ends": _back_ends()}
    for title, rows in sections.items():
        print(title)
        for name, text in rows.items():
            print(f"  {name:<12}{printable(text)}")


def _versions() -> dict[str, str]:
    versions = {"colofast": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "not installed"
    return versions


def _extras() -> dict[str, str]:
    missing = {extra: ", ".join(missing_libraries(extra)) for extra in EXTRAS}
    return {extra: f"lacks {own}; run: {pip_line(extra)}" if own else "installed" for extra, own in missing.items()}


def _devices() -> dict[str, str]:
    import torch

    devices = {"cpu": f"{platform.machine()}, {torch.get_num_threads()} threads"}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        devices[f"cuda:{index}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    if not torch.cuda.is_available():
        devices["cuda"] = "no GPU found" if torch.backends.cuda.is_built() else "this PyTorch is built without CUDA"
    return devices


def _launch_failure() -> str | None:
    """Only a launch shows that Triton has what it builds with, such as a C compiler and Python's headers."""
    import torch

    from colofast import backend, ops
    from colofast.ops.self_check import cannot_run

    x = torch.zeros(1, 64, dtype=torch.float16, device="cuda")
    try:
        with backend("triton"):
            ops.rms_norm(x, x[0])
    except Exception as error:  # compilers and drivers raise anything
        return f"a kernel {cannot_run(error)}"
    return None


def _back_ends() -> dict[str, str]:
    import torch

    from colofast.devices import default_device
    from colofast.ops import attention_libraries, native
    from colofast.ops.backend import triton_obstacle

    probe = torch.empty(0, 64, dtype=torch.float16, device=default_device())
    obstacles = {
        "torch": None,
        "triton": triton_obstacle(probe) or (_launch_failure() if probe.is_cuda else None),
        "native": native.MISSING,
        **{name: attention_libraries.obstacle(name, probe) for name in attention_libraries.LIBRARIES},
    }
    details = {
        "triton": "" if probe.is_cuda else ", interpreted",
        "native": f", colofast._C with {native.INSTRUCTION_SET} kernels",
    }
    return {
        name: (f"unavailable: {why}" if why else f"ready{details.get(name, '')}") + f" [{_TESTED_ON[name]}]"
        for name, why in obstacles.items()
    }
