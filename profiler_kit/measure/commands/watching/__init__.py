"""Make a stored run out of what a loop of the user's own reports."""
