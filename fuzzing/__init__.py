"""Damaged files and random graphs, thrown at the converter and the runtime; see CONTRIBUTING.md."""
