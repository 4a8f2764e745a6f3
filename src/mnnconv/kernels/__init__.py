"""Code that computes: C for the processor, OpenCL for the GPU. It never allocates, and decides nothing."""
