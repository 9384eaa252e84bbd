"""The cases of a named model: the calls that its ops get while it makes a clip."""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from colofast.kernels import tables
from colofast.models.endogen.model import EndoGen
from colofast.ops.dispatch import observing
from colofast.options.declaring import options_of
from colofast.pipelines import Pipeline
from colofast.tuning.calls import TOLERANCE, Call, Case, Cast
from colofast.tuning.common_cases import UPSAMPLERS, decoding_case, op_case

KEPT_VALUES = 65521  # of each tensor; a prime, so that rows differ when they are repeated
# They write to a cache, or follow each other too closely to be timed alone. `decoding_case` has them in a whole step.
DECODING_OPS = ("decode_layer_", "decode_logits", "cached_attention")


class _Sketch(NamedTuple):
    """A tensor's layout and first values. Whole activations would not all fit in memory together."""

    shape: torch.Size
    stride: tuple[int, ...]
    span: int
    values: Tensor

    @classmethod
    def of(cls, x: Tensor) -> "_Sketch":
        span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return cls(x.shape, x.stride(), span, x.detach().as_strided((min(span, KEPT_VALUES),), (1,)).clone())

    def tensor(self, cast: Cast) -> Tensor:
        return cast(self.values).repeat(-(-self.span // len(self.values))).as_strided(self.shape, self.stride)


def _repeat(function: Callable[..., Any], sketches: Sequence[Any], cast: Cast) -> Call:
    arguments = [x.tensor(cast) if isinstance(x, _Sketch) else x for x in sketches]
    return torch.no_grad()(lambda: function(*arguments))


class _OutOfTime(Exception):
    pass


class _Recorder:
    def __init__(self, dtype: torch.dtype, seconds: float) -> None:
        self.cases: dict[str, Case] = {}
        self.repeats: Counter[str] = Counter()
        self._dtype, self._deadline = dtype, time.perf_counter() + seconds

    def observe(self, name: str, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        signature = repr([name, *((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in arguments)])
        x = arguments[0]
        if x.is_cuda and torch.cuda.is_current_stream_capturing():  # its warm-up has just made the same calls
            return
        if time.perf_counter() > self._deadline:
            raise _OutOfTime
        if signature not in self.cases and name not in DECODING_OPS:
            sketches = [_Sketch.of(a) if isinstance(a, Tensor) and a.numel() else a for a in arguments]
            dtype = x.dtype if x.dtype in TOLERANCE else self._dtype
            self.cases[signature] = Case(name, "x".join(map(str, x.shape)), dtype, partial(_repeat, function, sketches))
        self.repeats[signature] += 1

    def count_steps(self, steps: int, *_: Any) -> None:
        """At the end of the one step that is run, in place of `steps`."""
        self.repeats = Counter({signature: steps * count for signature, count in self.repeats.items()})


def model_cases(
    pipe: Pipeline, height: int | None, width: int | None, frames: int | None, seconds: float
) -> list[Case]:
    """Makes one clip, in one denoising step. After `seconds` it stops, and gives the calls up to there."""
    recorder = _Recorder(pipe.dtype, seconds)
    arguments: dict[str, Any] = {"height": height, "width": width, "num_frames": frames, "progress": False}
    if pipe.needs_stream(frames):  # a long clip is made in windows of the model's own length
        arguments["num_frames"] = None
    if steps := getattr(options_of(pipe.spec.sampling).get("steps"), "default", None):
        arguments |= {"num_inference_steps": 1, "callback_on_step_end": partial(recorder.count_steps, steps)}
    if pipe.spec.follows_depth:
        noise = np.random.default_rng(0).random((frames or pipe.model.config.frames, 64, 64, 3), np.float32)
        arguments |= {"depth": 1 + noise[..., 0], "image": (255 * noise[0]).astype(np.uint8)}
    with warnings.catch_warnings(), tables.trying({}) as lookups, observing(recorder.observe), suppress(_OutOfTime):
        warnings.filterwarnings("ignore", "this model was trained on")  # no one will look at the clip
        pipe(**arguments)

    cases = [case._replace(repeats=recorder.repeats[signature]) for signature, case in recorder.cases.items()]
    if isinstance(pipe.model, EndoGen) and pipe.device.type == "cuda":
        rows = 1 + (options_of(pipe.spec.sampling)["guidance"].default != 1)
        cases.append(decoding_case(lambda: pipe.model, rows, pipe.dtype, pipe.model.config.tokens))
    if any(lookup.name == "transposed_convolution" for lookup in lookups):  # it is no op, and its key has no size
        cases += [op_case("upsample_conv", shape, "forward", pipe.dtype, pipe.device) for shape in UPSAMPLERS]
    return sorted(cases, key=lambda case: -case.repeats)
