"""What each job can be asked to do. An option is declared once, and nothing here imports torch.

The checks, the commands' flags and help, and the keys of config files all follow from these declarations.
"""

from colofast.options.declaring import Option, Options, as_flag, check_range, option, options_of
from colofast.options.generating import ClipOptions, DatasetOptions, GuidedSampling, Sampling
from colofast.options.reading import DEFAULT_FPS, MANUAL_CROP, MAX_FRAMES, MAX_SIDE, Layout, PrepareOptions
from colofast.options.training import DTYPE_NAMES, LoopSettings, Precision, Recipe, changeable

__all__ = [
    "DEFAULT_FPS",
    "DTYPE_NAMES",
    "MANUAL_CROP",
    "MAX_FRAMES",
    "MAX_SIDE",
    "ClipOptions",
    "DatasetOptions",
    "GuidedSampling",
    "Layout",
    "LoopSettings",
    "Option",
    "Options",
    "Precision",
    "PrepareOptions",
    "Recipe",
    "Sampling",
    "as_flag",
    "changeable",
    "check_range",
    "option",
    "options_of",
]
