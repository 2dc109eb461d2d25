"""Keep a script's trial from changing the user's files, or what the user keeps on a server.

`copies` is the trial's view of the files. Linux asks the `supervisor` before any program of the trial names a file, and
`answers` carries the call out on that view. Behind it, Landlock refuses any write that is left (`kernel`). Within a
trial's Python, `redirect` reads from the view without asking. `remote` guards the libraries that write to a server.
"""
