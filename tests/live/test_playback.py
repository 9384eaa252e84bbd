"""Pacing, the measured rate and the limits, on a simulated clock."""

import math
import random
from itertools import cycle

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from colofast.live.playback import Playback, RateMeter, Window
from colofast.live.settings import LIMITS, Settings


def simulate(window_seconds, fps, frames=12, windows=40):
    """When each frame is shown, the longest queue, and the last rate and latency."""
    playback, meter, costs = Playback(), RateMeter(0.0), cycle(window_seconds)
    now, started, ready = 0.0, 0.0, math.inf
    shown, longest = [], 0
    while len(shown) < frames * windows:
        if ready == math.inf and playback.wants_window(fps):
            started, ready = now, now + next(costs)
        due = max(playback.due(fps), now)
        if ready <= due:
            now, ready = ready, math.inf
            playback.add(Window([None] * frames, 0, started, now - started), now)
            rate, longest = meter.add(frames, now), max(longest, len(playback))
        else:
            now = due
            playback.pop(now, fps)
            shown.append(now)
    return np.array(shown), longest, rate, playback.latency


@given(seconds=st.floats(0.001, 20), fps=st.floats(1, 120), frames=st.integers(2, 32))
@example(seconds=1.0, fps=3.0, frames=2)
def test_frames_come_evenly_as_fast_as_the_model_and_the_limit_allow(seconds, fps, frames):
    shown, longest, rate, _ = simulate([seconds], fps, frames)
    expected = min(frames / seconds, fps)
    gaps = np.diff(shown[20 * frames :]) * expected
    assert gaps.min() > 0.75 and gaps.max() < 1.3
    assert gaps.mean() == pytest.approx(1, rel=0.03)
    assert rate == pytest.approx(expected, rel=0.1)
    assert longest <= 3 * frames


def test_windows_of_uneven_cost_leave_no_gap():
    draws = random.Random(0)
    shown, *_ = simulate([draws.uniform(0.9, 1.1) for _ in range(40)], fps=60)
    assert np.diff(shown).max() < 1.5 / 12  # shown as they came, one gap in twelve would be a second


def test_a_slow_first_window_is_soon_forgotten():
    shown, _, rate, latency = simulate([20] + [0.4] * 100, fps=60)
    assert np.diff(shown[12:]).max() < 0.05
    assert rate == pytest.approx(30)
    assert 0.4 <= latency < 0.6


def test_a_fast_model_does_not_run_ahead_of_the_screen():
    _, longest, _, latency = simulate([0.01], fps=8)
    assert longest == 12 and latency <= 1 / 8 + 0.02


@pytest.mark.parametrize("name", LIMITS)
def test_each_limit_is_held(name):
    low, high = LIMITS[name]
    for value in low, high:
        assert getattr(Settings().changed({name: value}, {}), name) == value
    for value in low - 1, high + 1, math.nan, math.inf, 10**400, None, True, "3", [3]:
        with pytest.raises(ValueError, match=f"{name} must be a .*number from {low} to {high}, not"):
            Settings().changed({name: value}, {})


def test_a_change_of_one_attribute_keeps_the_others():
    attributes = {"finding": ("normal", "polyp"), "light": ("wli", "nbi")}
    settings = Settings({"finding": "polyp"}).changed({"label": {"light": "nbi"}}, attributes)
    assert settings.label == {"finding": "polyp", "light": "nbi"}
    assert settings.changed({"label": {"finding": None}}, attributes).label == {"light": "nbi"}
