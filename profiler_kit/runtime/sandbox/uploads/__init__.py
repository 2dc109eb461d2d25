"""Hold back a trial's writes to remote stores, and let its reads through.

`requests` says which HTTP requests write, and `clients` sends those to the `stand_in` server, which answers with a
success. `native` and `commands` cover the libraries and programs that do not use Python's HTTP clients. Each notes what
it held back in the `record`.
"""
