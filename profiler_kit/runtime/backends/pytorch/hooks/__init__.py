"""Follow an unchanged torch script, and apply settings to it from outside."""
