"""Read the stacks of a script's processes from outside: for the lines that take its time, and for a stall."""
