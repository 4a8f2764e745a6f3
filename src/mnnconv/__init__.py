"""Convert models to MNN, then verify, quantize and run them."""
