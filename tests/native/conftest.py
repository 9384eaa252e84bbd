import pytest

from colofast.ops import native


@pytest.fixture(params=["avx512", "avx2", "portable"])
def instruction_set(request, monkeypatch):
    if native.MISSING or request.param not in native._C.INSTRUCTION_SETS:
        pytest.skip(native.MISSING or f"this processor has no {request.param}")
    monkeypatch.setattr(native, "INSTRUCTION_SET", request.param)


@pytest.fixture
def kernel_calls(monkeypatch):
    """The names of the C++ functions that run."""
    names, call = [], native.call
    monkeypatch.setattr(native, "call", lambda name, values: (names.append(name), call(name, values)))
    return names
