"""PyTorch. A watched script imports only `hooks`, so this file imports nothing."""
