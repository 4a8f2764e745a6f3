"""Compare a file with its source layer by layer, and find where they part."""
