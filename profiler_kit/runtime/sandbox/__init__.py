"""Keep a script's trial from changing the user's files, or what the user keeps on a server.

`redirect` sends Python's writes to a scratch folder, and `libraries` those of libraries that write natively. Behind
them, `kernel` refuses any write that is left. Where it may, it also covers the project's folder with an overlay, in
which any program can write. `remote` installs the guards on the libraries that write to a server.
"""
