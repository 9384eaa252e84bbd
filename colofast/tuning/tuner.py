"""The search. A survey finds the keys that the cases look up; then each key is settled, the most valuable first."""

import math
import statistics
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from colofast.kernels import tables
from colofast.kernels.launch import Config
from colofast.kernels.tables import Lookup, Settings
from colofast.tuning import timing
from colofast.tuning.calls import Case
from colofast.tuning.candidates import OFF, candidates, is_library_call, is_route, spelled
from colofast.tuning.saving import FAULTED, Cache
from colofast.tuning.trial import Trial, expected_of

SURVEY_SHARE = 0.5  # of the budget, at most
MOST_CASES = 3  # for one key: those that take the most time
# A challenger must be faster in each of this many fresh rounds, which luck alone gives once in 128, and by this share.
ROUNDS, LEAST_GAIN = 7, 0.03
PYTORCH, OUT_OF_MEMORY = "PyTorch", "out of memory"

Key = tuple[str, str]
Result = TypeVar("Result")


class Use(NamedTuple):
    """One case's look-up of a key."""

    case: Case
    lookup: Lookup
    behind: list[Lookup]  # the routes that led to it
    seconds: float  # of all the case's repeats

    def settings(self, config: Config) -> Settings:
        routes = {(route.name, route.key): route.entry for route in self.behind}
        return routes | {(self.lookup.name, self.lookup.key): config}

    def label(self, config: Config) -> str:
        return f"{self.lookup.name} {self.lookup.key}: {spelled(config)}"


@dataclass
class Finding:
    """Times are in ms: a call's mean over the cases, weighted by their repeats. NaN where there is none."""

    name: str
    key: str
    cases: list[Case]
    before: float = math.nan
    after: float = math.nan
    pytorch: float = math.nan
    library: float = math.nan
    winner: Config | None = None  # None: nothing changed
    tried: int = 0
    rejected: Counter[str] = field(default_factory=Counter)  # "wrong", or the class of an error
    is_cut_short: bool = False


class _DeviceFault(Exception):
    """After one, this process can run nothing more on the GPU."""


class Tuner:
    """Tunes on `device` for `seconds` from now. Each winner is saved as it is found.

    Attributes:
        findings: For each key that was settled, in that order.
        skipped: The cases that could not run, with the class of the error.
        unsurveyed: How many cases the budget left no time to look at.
        waiting: The keys that it left no time to settle.
    """

    def __init__(self, device: torch.device, seconds: float) -> None:
        self.device, self.cache = device, Cache(device)
        self.findings: dict[Key, Finding] = {}
        self.skipped: list[tuple[Case, str]] = []
        self.unsurveyed = 0
        self.waiting: set[Key] = set()
        self._uses: dict[Key, list[Use]] = defaultdict(list)
        self._deadline = time.perf_counter() + seconds

    def seconds_left(self) -> float:
        return self._deadline - time.perf_counter()

    def run(self, cases: Iterable[Case], on_finding: Callable[[Finding], object] = lambda finding: None) -> None:
        timing.wait(self.device)
        # The default stream cannot be captured.
        with torch.cuda.stream(torch.cuda.Stream(self.device)) if self.device.type == "cuda" else nullcontext():
            try:
                self._survey(list(cases))
                while self.waiting and self.seconds_left() > 0:
                    if finding := self._settle_next():
                        on_finding(finding)
            except _DeviceFault as fault:
                warnings.warn(f"the GPU faulted on {fault}; run this again to go on without it", stacklevel=1)

    def _attempt(self, work: Callable[[], Result], label: str) -> Result | str:
        """What `work` returns, or the class of its error: the text may hold paths."""
        if label in tables.config_table(self.device).get(FAULTED, {}):
            return "faulted before"
        try:
            result = work()
            timing.wait(self.device)
        except _DeviceFault:
            raise
        except torch.OutOfMemoryError:  # the probe below could run out too, and pass for a fault
            return OUT_OF_MEMORY
        except Exception as error:
            try:
                torch.rand(1, device=self.device).item()  # raises after a fault or a broken capture
            except RuntimeError:
                self.cache.keep(FAULTED, label, {})
                raise _DeviceFault(label) from error
            return type(error).__name__
        return result

    def _survey(self, cases: list[Case]) -> None:
        reserved, self.unsurveyed = (1 - SURVEY_SHARE) * self.seconds_left(), len(cases)
        for case in cases:
            if self.seconds_left() < reserved:
                break
            if failure := self._attempt(partial(self._survey_case, case), f"{case.op} {case.shape}"):
                self.skipped.append((case, failure))
            self.unsurveyed -= 1

    def _survey_case(self, case: Case) -> None:
        """Also looks down the routes that are not taken: a kernel may win once its tiles are tuned."""
        trial, found = Trial(case, self.device), dict[Key, Use]()
        lookups, seconds = trial.survey({})

        def note(lookups: list[Lookup]) -> None:
            behind: dict[Key, Lookup] = {}
            for lookup in lookups:
                key = lookup.name, lookup.key
                if key not in found and candidates(lookup):
                    found[key] = Use(case, lookup, list(behind.values()), seconds * case.repeats)
                if is_route(lookup) and lookup.name != "dependent_launch":  # which runs the same kernels either way
                    behind.setdefault(key, lookup)

        note(lookups)
        for use in [use for use in found.values() if is_route(use.lookup)]:
            for config in self._challengers([use]):
                if not is_library_call(use.lookup.name, config):
                    seen = self._attempt(partial(trial.survey, use.settings(config)), use.label(config))
                    if not isinstance(seen, str):
                        note(seen[0])
        for key, use in found.items():
            self._uses[key].append(use)
            self.waiting.add(key)

    def _entry(self, lookup: Lookup) -> Config:
        return tables.tuned(lookup.name, lookup.key, {}, self.device)

    def _challengers(self, uses: list[Use]) -> list[Config]:
        """The candidates that differ from what runs now. The default is one, since a table can be out of date."""
        first = uses[0].lookup
        present, configs = self._entry(first), candidates(first) + [{}] * (not is_route(first))
        return [c for c in configs if any(use.lookup.default | c != use.lookup.default | present for use in uses)]

    def _is_reached(self, use: Use) -> bool:
        return all(route.default | self._entry(route) == route.default | route.entry for route in use.behind)

    def _value(self, key: Key) -> tuple[bool, bool, float]:
        """What is in use goes first. Routes precede tiles: they can gain the most, and need no more compiling."""
        uses = self._uses[key]
        return any(map(self._is_reached, uses)), is_route(uses[0].lookup), sum(use.seconds for use in uses)

    def _settle_next(self) -> Finding | None:
        key = max(sorted(self.waiting), key=self._value)
        self.waiting.remove(key)
        uses = sorted(self._uses[key], key=lambda use: -use.seconds)[:MOST_CASES]
        finding = self._attempt(partial(self._settle, uses), " ".join(key))
        if isinstance(finding, str):
            self.skipped.append((uses[0].case, finding))
            return None
        if finding.winner is not None:
            self.cache.keep(*key, finding.winner)
            # A route that was turned down may win now.
            self.waiting.update((way.name, way.key) for use in uses if not self._is_reached(use) for way in use.behind)
        if finding.winner is not None or key not in self.findings:
            self.findings[key] = finding
        return finding

    def _settle(self, uses: list[Use]) -> Finding:
        lookup, repeats = uses[0].lookup, [use.case.repeats for use in uses]
        finding = Finding(lookup.name, lookup.key, [use.case for use in uses])
        sound = [self._entry(lookup), *self._challengers(uses)]
        present, finding.tried = sound[0], len(sound)
        samples = []
        for use in uses:
            samples.append(self._screen(use, sound, finding))
            sound = [config for config in sound if use.label(config) in samples[-1]]

        def ms(config: Config) -> float:
            return statistics.fmean([each[uses[0].label(config)] for each in samples], repeats)

        def is_library(config: Config) -> bool:
            return all(is_library_call(lookup.name, use.lookup.default | config) for use in uses)

        finding.pytorch = statistics.fmean([each.get(PYTORCH, math.nan) for each in samples], repeats)
        finding.library = min(map(ms, filter(is_library, sound)), default=math.nan)
        best = min(sound, key=ms, default=None)
        if best is not None and present in sound:
            finding.before = finding.after = ms(present)
            if ms(best) < (1 - LEAST_GAIN) * ms(present):
                self._confirm(uses, present, best, finding)
        elif best is not None and OUT_OF_MEMORY not in finding.rejected:  # what runs now is wrong, or fails
            finding.winner, finding.after = best, ms(best)
        return finding

    def _screen(self, use: Use, configs: list[Config], finding: Finding) -> dict[str, float]:
        """One sample of plain PyTorch, and by its label of each configuration that gives the reference's result."""
        expected = expected_of(use.case, use.settings(OFF))
        trial, samples = Trial(use.case, self.device), dict[str, float]()

        def checked_ms(settings: Settings) -> float | str:
            return trial.ms(settings) if trial.is_right(settings, expected) else "wrong"

        for config in configs:
            if self.seconds_left() <= 0:
                finding.is_cut_short = True
                return samples
            outcome = self._attempt(partial(checked_ms, use.settings(config)), use.label(config))
            if isinstance(outcome, str):
                finding.rejected[outcome] += 1
            else:
                samples[use.label(config)] = outcome
        outcome = self._attempt(partial(trial.reference_ms, use.settings(OFF)), f"{PYTORCH}'s {use.case.op}")
        return samples if isinstance(outcome, str) else samples | {PYTORCH: outcome}

    def _confirm(self, uses: list[Use], present: Config, challenger: Config, finding: Finding) -> None:
        """With fresh samples, because the best of many was also the luckiest."""
        rounds = [self._rounds(use, present, challenger) for use in uses]
        if any(len(own) < ROUNDS for own in rounds):
            finding.is_cut_short = True
            return
        before, after = np.average(rounds, 0, [use.case.repeats for use in uses]).T
        finding.before = finding.after = float(np.median(before))
        if (after < before).all() and np.median(after) < (1 - LEAST_GAIN) * finding.before:
            finding.winner, finding.after = challenger, float(np.median(after))

    def _rounds(self, use: Use, *configs: Config) -> list[list[float]]:
        """They take turns to go first, so that drift favours neither."""
        trial, rounds = Trial(use.case, self.device), list[list[float]]()
        while len(rounds) < ROUNDS and self.seconds_left() > 0:
            order = -1 if len(rounds) % 2 else 1
            rounds.append([trial.ms(use.settings(config)) for config in configs[::order]][::order])
        return rounds
