"""Sampling EndoGen."""
