"""Swaps colofast's kernels into other people's models."""

from colofast.patching.apply import patch, unpatch
from colofast.patching.comparison import Comparison, compare
from colofast.patching.report import PatchReport

__all__ = ["Comparison", "PatchReport", "compare", "patch", "unpatch"]
