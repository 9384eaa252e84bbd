"""Swaps colofast's kernels into other people's models."""

from colofast.patching.apply import patch, unpatch
from colofast.patching.report import PatchReport

__all__ = ["PatchReport", "patch", "unpatch"]
