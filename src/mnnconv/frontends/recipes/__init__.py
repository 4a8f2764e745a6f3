"""Decompositions into the IR that more than one frontend needs, one subject a module."""
