"""Training EndoGen."""
