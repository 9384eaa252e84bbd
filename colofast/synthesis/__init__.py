"""A whole synthetic dataset from one model: `colofast generate --per-class` and `--balance`."""

from colofast.synthesis.job import generate_dataset
from colofast.synthesis.plan import Plan

__all__ = ["Plan", "generate_dataset"]
