"""The CPU, CUDA and OpenCL backends, and the kernel generator that they share."""
