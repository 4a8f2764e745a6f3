"""The driver for Vulkan, Metal and OpenGL, through wgpu. It knows nothing of graphs."""
