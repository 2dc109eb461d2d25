"""Find the known mistakes of a torch script, and measure what each costs without changing its training."""
