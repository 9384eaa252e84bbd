"""What a run writes, and what its log says."""
