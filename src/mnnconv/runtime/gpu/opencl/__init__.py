"""The OpenCL driver: devices, memory, queues, and building kernels. It knows nothing of graphs."""
