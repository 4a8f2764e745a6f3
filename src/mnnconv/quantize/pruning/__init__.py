"""Structured pruning: whole channels, heads and hidden units go, and the layers after them are fitted again."""
