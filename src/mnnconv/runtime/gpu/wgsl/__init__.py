"""Translates the kernels from OpenCL C to WGSL, so that each is written once.

The translator is a partial evaluator. It computes what is constant, unrolls the loops that ask for it, and resolves
each pointer to one buffer or array. What it cannot translate is an error.
"""
