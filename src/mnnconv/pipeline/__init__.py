"""Whole jobs: convert, compress, check and only then publish, for one model or for a list of them."""
