"""Sampling ColoDiff, in clips and in streams."""
