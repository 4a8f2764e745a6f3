"""Measurements of speed and memory beside peers. Run each from the project's root: `python -m benchmarks.NAME`."""
