"""Take the measurements: rounds, the trials of a round, their turns, and what is added to each measurement."""
