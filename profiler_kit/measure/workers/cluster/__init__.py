"""Measuring on a Ray cluster. The parent schedules as it does at home, and each node starts the workers."""
