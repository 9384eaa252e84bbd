"""Training DepthPilot."""
