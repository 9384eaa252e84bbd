from types import SimpleNamespace

import pytest

from colofast.kernels import tables
from colofast.ops.dispatch import forget_plans
from colofast.tuning import model_cases, timing, tuner


@pytest.fixture(autouse=True)
def restart(tmp_path, monkeypatch):
    """Each test has an empty cache. Calling this forgets what a new process would not know."""

    def forget():
        tables.load_table.cache_clear()
        forget_plans()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    forget()
    yield forget
    forget()


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a test adds to `clock.now`, and by `clock.tick` each time that it is read."""
    clock = SimpleNamespace(now=0.0, tick=0.0)

    def read():
        clock.now += clock.tick
        return clock.now

    for module in model_cases, timing, tuner:
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=read))
    return clock
