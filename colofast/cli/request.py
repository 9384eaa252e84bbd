"""What `colofast generate` hands to either of its jobs."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from colofast.options.declaring import as_flag, options_of
from colofast.options.generating import Sampling

if TYPE_CHECKING:
    from colofast.pipelines import Pipeline


class Request(NamedTuple):
    load: Callable[[], "Pipeline"]  # slow, so a job calls it once it has checked the rest
    labels: list[str]
    given: Mapping[str, Any]  # the sampling options on the command line
    shape: Mapping[str, Any]  # the pipeline's `height`, `width` and `num_frames`
    output: Path
    seed: int | None
    fps: float | None
    overwrite: bool
    progress: bool

    def sampling(self, pipe: "Pipeline") -> Sampling:
        """The given options over the model's defaults. One that the model lacks is refused, not ignored."""
        if foreign := [name for name in self.given if name not in options_of(pipe.spec.sampling)]:
            raise ValueError(f"{as_flag(foreign[0])} does not apply to {pipe.spec.name}; leave it out")
        return pipe.spec.sampling(**self.given)
