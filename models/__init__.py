"""profkit's built-in workloads. Each has random weights and synthetic data, and loads like a user's own."""
