"""The values that all layers share. Nothing here imports a framework."""

VERSION = "0.1.0"
