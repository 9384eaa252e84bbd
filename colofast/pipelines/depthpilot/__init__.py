"""Sampling DepthPilot."""
