"""Whole channels: which must go together, how to take them out, and which of them training has zeroed."""
