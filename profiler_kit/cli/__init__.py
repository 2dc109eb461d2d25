"""The command line: the one place that prints and exits. Heavy imports wait until a command runs."""
