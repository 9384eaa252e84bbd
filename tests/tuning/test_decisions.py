"""The tuner on pretended kernels, whose times come from a pretended clock."""

import itertools
import math

import pytest
import torch

from colofast.kernels import tables
from colofast.kernels.tables import route, tuned
from colofast.ops.backend import current_backend
from colofast.tuning import candidates, report
from colofast.tuning.calls import Case
from colofast.tuning.tuner import Tuner

CPU = torch.device("cpu")
ROWS = 2_000_000  # so many that one wrong value is within the tolerance of the norm


@pytest.fixture
def kernel(clock, monkeypatch):
    """Makes a case. `seconds` has each tile's time, or a function that gives it; tile 1 is the default.

    PyTorch takes a second. With `taken`, there is a route round the kernel, and that is its default.
    """

    def make(seconds, *, key="key", taken=None, spoil=lambda tile, out: None, unwritten=(), repeats=1, rows=4):
        monkeypatch.setitem(candidates.TILES, "kernel", candidates.grid(tile=seconds))

        def call():
            out = torch.empty(rows)
            if current_backend() == "torch" or (taken is not None and not route("op", key, taken, CPU)):
                clock.now += 1
                return out.fill_(1)
            tile = tuned("kernel", key, {"tile": 1}, CPU)["tile"]
            clock.now += seconds[tile]() if callable(seconds[tile]) else seconds[tile]
            if tile not in unwritten:
                spoil(tile, out.fill_(1))
            return out

        return Case("op", key, torch.float32, lambda cast: call, repeats)

    return make


def tune(*cases, seconds=math.inf, **options):
    tuner = Tuner(CPU, seconds)
    tuner.run(cases, **options)
    return tuner


def saved():
    return tables.read_cache(tables.cache_path(CPU))


def changes_nothing(case):
    (finding,) = tune(case).findings.values()
    return finding.tried > 1 and not finding.is_cut_short and saved() == {}


def test_the_fastest_is_kept_and_reported_beside_pytorch(kernel):
    tuner = tune(kernel({1: 0.5, 2: 0.4, 3: 0.25, 4: 0.6}))
    assert saved() == {"kernel": {"key": {"tile": 3}}}
    assert "| kernel | key | op key | 500 | 250 | 1000 |  | now tile=3 |" in report.markdown(tuner, "a test")


def test_a_small_gain_changes_nothing(kernel):
    assert changes_nothing(kernel({1: 1.0, 2: 0.98}))


def test_a_gain_that_comes_and_goes_changes_nothing(kernel):
    noisy = itertools.cycle([0.5, 0.5, 0.5, 0.5, 1.1])
    assert changes_nothing(kernel({1: 1.0, 2: lambda: next(noisy)}))


def test_a_machine_that_speeds_up_favours_no_one(kernel, clock):
    assert changes_nothing(kernel(dict.fromkeys([1, 2, 3], lambda: 1 / (1 + clock.now))))


def test_wrong_and_failing_candidates_are_passed_over(kernel, tmp_path):
    def spoil(tile, out):
        if tile == 2:
            raise RuntimeError(f"cannot compile {tmp_path}")
        if tile == 3:
            out[-1] = 0
        if tile == 4:
            out *= 1.002

    tuner = tune(kernel({1: 1.0, 2: 0.1, 3: 0.1, 4: 0.1, 5: 0.5}, spoil=spoil, rows=ROWS))
    assert saved() == {"kernel": {"key": {"tile": 5}}}
    text = report.markdown(tuner, "a test")
    assert "1 RuntimeError, 2 wrong" in text and str(tmp_path) not in text


def test_a_candidate_that_writes_nothing_does_not_inherit_right_values(kernel, monkeypatch):
    stale, empty = torch.ones(4), torch.empty

    def reused(rows):  # as an allocator hands back the last result's memory, unless it is told to fill it
        return empty(rows) if torch.are_deterministic_algorithms_enabled() else stale.clone()

    monkeypatch.setattr(torch, "empty", reused)
    assert changes_nothing(kernel({1: 1.0, 2: 0.1}, unwritten=[2]))
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_wrong_default_gives_way_to_a_slower_right_one(kernel):
    tune(kernel({1: 0.1, 2: 0.5}, spoil=lambda tile, out: out.mul_(tile / 2)))
    assert saved() == {"kernel": {"key": {"tile": 2}}}


def test_a_second_run_can_go_back_to_the_default(kernel, restart):
    tune(kernel({1: 1.0, 2: 0.5}))
    restart()
    assert tuned("kernel", "key", {"tile": 1}, CPU) == {"tile": 2}
    tune(kernel({1: 0.2, 2: 0.5}))
    restart()
    assert tuned("kernel", "key", {"tile": 1}, CPU) == {"tile": 1}


def test_a_kernel_that_loses_is_routed_round(kernel):
    finding = tune(kernel({1: 2.0, 2: 1.5}, taken=True)).findings["op", "key"]
    assert saved()["op"] == {"key": {"taken": 0}}
    assert (finding.before, finding.after, finding.library) == pytest.approx((2000, 1000, 1000))


@pytest.mark.parametrize("taken", [True, False])
def test_a_route_is_decided_again_once_its_tiles_are_tuned(kernel, taken):
    tune(kernel({1: 2.0, 2: 0.5}, taken=taken))
    assert saved() == {"op": {"key": {"taken": 1}}, "kernel": {"key": {"tile": 2}}}


@pytest.mark.parametrize(("repeats", "tile"), [(1, 2), (10, 1)])
def test_cases_that_share_a_key_are_weighed_by_their_repeats(kernel, repeats, tile):
    tune(kernel({1: 1.0, 2: 0.5}), kernel({1: 0.1, 2: 0.2}, repeats=repeats))
    assert tuned("kernel", "key", {"tile": 1}, CPU) == {"tile": tile}


def test_the_budget_goes_to_the_most_valuable_first(kernel, clock):
    cases = [kernel({1: 1.0, 2: 0.5}, key=key, repeats=repeats) for key, repeats in {"a": 1, "b": 9, "c": 3}.items()]
    tuner = tune(*cases, seconds=30)
    assert saved() == {"kernel": {"b": {"tile": 2}}}
    assert 30 <= clock.now <= 32
    text = report.markdown(tuner, "a test")
    assert "out of time" in text and "not reached: 1." in text


def test_the_survey_leaves_half_of_the_budget(kernel):
    tuner = tune(*(kernel({1: 1.0, 2: 0.5}, key=str(number)) for number in range(30)), seconds=39)
    assert tuner.unsurveyed == 20 and len(saved()["kernel"]) == 1


def test_winners_are_saved_before_an_interruption(kernel):
    def interrupt(finding):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(*(kernel({1: 1.0, 2: 0.5}, key=key) for key in "ab"), on_finding=interrupt)
    assert list(saved()["kernel"]) == ["a"]


def test_a_case_that_cannot_run_is_left_out(kernel):
    def build(cast):
        raise torch.OutOfMemoryError

    tuner = tune(Case("large", "", torch.float32, build), kernel({1: 1.0, 2: 0.5}))
    assert "Left out: large at 1 of its shapes (out of memory)" in report.markdown(tuner, "a test")
    assert saved() == {"kernel": {"key": {"tile": 2}}}


def test_the_next_run_goes_on_without_a_candidate_that_faulted(kernel, monkeypatch, restart):
    def fault(*_, **__):
        raise RuntimeError("an illegal memory access was encountered")

    with monkeypatch.context() as device:

        def spoil(tile, out):
            if tile == 2:
                device.setattr(torch, "rand", fault)
                fault()

        case = kernel({1: 1.0, 2: 0.1, 3: 0.5}, spoil=spoil)
        with pytest.warns(UserWarning, match="faulted on kernel key: tile=2"):
            tune(case)
    restart()
    tune(case)
    assert saved()["kernel"] == {"key": {"tile": 3}}
