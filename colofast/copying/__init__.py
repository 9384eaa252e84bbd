"""The copy check, which `generate` and `evaluate` both run."""

from colofast.copying.check import DUPLICATE, NO_PROOF, CopyCheck, CopyFinder, Match, check_copies

__all__ = ["DUPLICATE", "NO_PROOF", "CopyCheck", "CopyFinder", "Match", "check_copies"]
