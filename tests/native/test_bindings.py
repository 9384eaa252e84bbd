"""`colofast._C` refuses arrays that its kernels would misread."""

import numpy as np
import pytest

_C = pytest.importorskip("colofast._C")


def floats(*shape):
    return np.ones(shape, np.float32)


def call(**changes):
    arguments = {
        "x": floats(4, 3),
        "base_weight": floats(2, 3),
        "spline_weight": floats(2, 3, 8),
        "spline_scaler": floats(2, 3),
        "grid": floats(3, 12).cumsum(1),
        "spline_order": 3,
        "threads": 1,
        "instruction_set": _C.INSTRUCTION_SET,
    }
    return _C.KANCall(**{**arguments, **changes})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": floats(4, 5)}, r"x is float32 of shape \(4, 5\).*\[4, 3\]"),
        ({"x": np.ones((4, 3))}, "x is float64"),
        ({"x": floats(3, 4).T}, "contiguous"),
        ({"x": floats(0, 3)}, "no empty array"),
        ({"spline_scaler": floats(3, 2)}, "spline_scaler"),
        ({"spline_order": 4}, "order of 1 to 3"),
        ({"grid": floats(3, 11)}, "grid is"),
        ({"grid": -floats(3, 12).cumsum(1)}, "ascending"),
        ({"grid": floats(3, 12) * np.nan}, "finite"),
        ({"instruction_set": "mmx"}, "'mmx'.*portable"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        call(**changes)


def test_results_need_the_right_shape():
    with pytest.raises(ValueError, match="y is"):
        call().forward(floats(3, 2))
    with pytest.raises(ValueError, match="d_scaler is"):
        call().weight_gradients(floats(4, 2), floats(2, 3), floats(2, 3, 8), floats(0))


def test_the_fastest_instruction_set_is_chosen():
    ranked = [name for name in ("avx512", "avx2", "portable") if name in _C.INSTRUCTION_SETS]
    assert ranked[0] == _C.INSTRUCTION_SET
    assert ranked[-1] == "portable"
