"""What the tests share: toy workloads, made-up timings and a way to call the real program."""
