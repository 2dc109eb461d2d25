"""What runs in the parent: it starts workers and gives them turns, and imports no framework or user code."""
