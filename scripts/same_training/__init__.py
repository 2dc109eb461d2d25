"""The cases of bench_same_training.py, which the tests use too."""
