"""A model as a C project that runs without Python: the commands of one static plan, its weights and its kernels."""
