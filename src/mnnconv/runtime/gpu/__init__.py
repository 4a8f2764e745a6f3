"""The GPU backend: a graph becomes a list of kernel launches whose arguments are set once.

The modules here fuse, tile and tune. Only the driver in `opencl/` talks to a device.
"""
