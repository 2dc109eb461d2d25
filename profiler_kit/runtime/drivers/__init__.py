"""Who takes the steps: our loop over a workload, or a loop of the user's own."""
