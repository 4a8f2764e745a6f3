"""Quantization-aware training on torchao. Its modules import PyTorch, so they are loaded only when asked for."""
