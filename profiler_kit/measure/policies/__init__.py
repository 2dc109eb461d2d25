"""What to measure next. Each policy is a pure function of what has been measured so far."""
