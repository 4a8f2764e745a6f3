"""The OpenCL backend: a graph becomes a list of kernel launches whose arguments are set once."""
