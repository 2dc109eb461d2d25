"""A module for each setting: how to apply it, how to verify it, and its edits to the user's code."""
