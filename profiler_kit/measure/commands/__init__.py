"""What each command that measures does, from its request to its run."""
