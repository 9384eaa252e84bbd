import gc
import os
import re
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when a kernel is defined
    if find_spec("triton"):
        from tests import strict_interpreter

        strict_interpreter.install()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=12, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Interpreted, bf16 is slow but for a sample: each op's tests, with each named variant, at their first size."""
    sampled = set()
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if not HAS_GPU and params.get("dtype") == "bfloat16":
            test = item.path, item.originalname, *(value for value in params.values() if isinstance(value, str))
            if test in sampled or item.path.parent.name != "ops":
                item.add_marker(pytest.mark.slow)
            sampled.add(test)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _away_from_the_users_cache(tmp_path_factory):
    """But for the Hub's downloads."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(home / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=HAS_GPU)
def _sharing_the_gpu(request, tmp_path_factory):
    """Workers share one card, so tests that take gigabytes go one at a time, and give them back."""
    is_large = re.search("int32|32_bit|billion|full_size", request.node.name)
    with FileLock(tmp_path_factory.getbasetemp().parent / "gpu.lock") if is_large else nullcontext():
        yield
        if torch.cuda.memory_reserved() > 2**30:
            gc.collect()
            torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def device():
    """Where Triton kernels run: the GPU, or the CPU under the interpreter."""
    return torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture
def graph_device(device, monkeypatch):
    """Where `GraphCache` captures: the GPU, or the CPU under an emulation of CUDA graphs."""
    if not HAS_GPU:
        from tests.emulated_graphs import emulate

        emulate(monkeypatch)
    return device


@pytest.fixture
def fp8_device(device):
    """Where fp8 kernels run."""
    if HAS_GPU and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    return device


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(scope="session")
def shared():
    """The folder of conformance cases and real clips beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "conformance").is_dir():
        pytest.skip("the conformance cases and real clips are not beside this checkout")
    return folder
