"""The PyTorch backend. A watched script needs only a part of it, so this file imports nothing."""
