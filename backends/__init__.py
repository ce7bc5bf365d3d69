"""The CPU, CUDA and OpenCL backends, and the kernel generator and cache that they share."""
