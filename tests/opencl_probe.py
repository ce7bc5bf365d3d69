"""Exits with 0 if an OpenCL device builds and runs a kernel. Run it as a script: a broken driver may abort."""

import sys

import numpy as np
import pyopencl as cl

SOURCE = "__kernel void count(__global int *out) { out[get_global_id(0)] = get_global_id(0); }"


def launches(device):
    context = cl.Context([device])
    queue, result = cl.CommandQueue(context), np.zeros(4, np.int32)
    buffer = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, result.nbytes)
    cl.Program(context, SOURCE).build().count(queue, result.shape, None, buffer)
    cl.enqueue_copy(queue, result, buffer)
    return result.tolist() == [0, 1, 2, 3]


def main():
    try:
        works = any(launches(device) for platform in cl.get_platforms() for device in platform.get_devices())
    except cl.Error as error:
        return f"OpenCL does not work: {error}"
    return 0 if works else "OpenCL has no device that runs a kernel"


if __name__ == "__main__":
    sys.exit(main())
