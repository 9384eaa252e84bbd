"""Training ColoDiff."""
