"""DepthPilot, and the frozen parts that only it uses."""
