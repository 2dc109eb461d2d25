"""The hooks that find the steps and phases of an unchanged torch script."""
