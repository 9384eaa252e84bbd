"""`colofast prepare` as a function: from recordings to a dataset of short, cropped clips."""

from colofast.data.preparing.job import prepare
from colofast.data.preparing.summary import Summary

__all__ = ["Summary", "prepare"]
