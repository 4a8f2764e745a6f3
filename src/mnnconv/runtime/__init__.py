"""Loads a model, plans it for given input shapes, and runs it on a backend."""
