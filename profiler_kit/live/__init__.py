"""Profiling inside the user's own loop. It runs in their process, and only sends messages."""
