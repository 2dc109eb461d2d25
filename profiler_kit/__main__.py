"""`python -m profiler_kit` is `profkit`."""

from profiler_kit.cli.main import main

main()
