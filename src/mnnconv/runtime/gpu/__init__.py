"""The GPU backends: a graph becomes a list of kernel launches whose arguments are set once.

The modules here fuse, tile and tune for all of them. Only `opencl/` and `webgpu/` talk to a device, as `driver` says.
"""
