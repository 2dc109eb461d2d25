"""Keep a script's trial from changing the user's files.

`redirect` sends Python's writes to a scratch folder, and `libraries` those of libraries that write natively. Behind
them, `kernel` refuses any write that is left. Where it may, it also covers the project's folder with an overlay, in
which any program can write.
"""
