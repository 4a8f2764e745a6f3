"""Compare a converted model with its source framework, and with stock MNN."""
