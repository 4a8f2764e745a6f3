"""Loads a model, plans it, and runs it on a backend."""
