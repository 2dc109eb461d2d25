"""Pure functions over profiler traces."""
