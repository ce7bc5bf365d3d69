"""A backend that runs generated kernels, in one file: memory, a dialect, and how to build and launch.

It drives the first OpenCL device as a small GPU. `backends/opencl` is the same with a pool, locks and real limits.
"""

import struct

import numpy as np
import pyopencl as cl

import autodiff as ad
from backends.building import CompilerLog
from backends.codegen.dialects import OPENCL, Machine
from backends.generated import KernelBackend
from dispatch.ir.kernel import Target


def first_device():
    return cl.get_platforms()[0].get_devices()[0]


class SmallBackend(KernelBackend):
    @classmethod
    def discover(cls):
        return [ad.DeviceInfo(first_device().name)]

    def __init__(self, device):
        machine = Machine(OPENCL, Target(gpu=True, units=8, packs=False), threads=64, shared_bytes=16 << 10)
        super().__init__(device, machine, machine, most_programs=1)
        self.context = cl.Context([first_device()])
        self.queue = cl.CommandQueue(self.context)

    def reserve(self, nbytes):
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)

    def overwrite(self, buffer, array):
        cl.enqueue_copy(self.queue, buffer, array.reshape(-1).view(np.uint8))

    def read(self, buffer, start, array):
        cl.enqueue_copy(self.queue, array.reshape(-1).view(np.uint8), buffer, src_offset=start)

    def build(self, text, names):
        try:
            program = cl.Program(self.context, text).build(["-w"])
        except cl.Error as error:
            raise CompilerLog(str(error)) from None
        return [cl.Kernel(program, name) for name in names]

    def launcher(self, function, source, operations):
        def launch(buffers, fields):
            numbers = [struct.pack(source.fields, *fields)] if fields else []
            for position, argument in enumerate(buffers + numbers):
                function.set_arg(position, argument)
            cl.enqueue_nd_range_kernel(self.queue, function, (source.blocks * source.threads,), (source.threads,))

        return launch

    def replayer(self, kernels, count):
        launchers = [self.launcher(kernel.function, kernel.source, kernel.operations) for kernel in kernels]

        def replay(given):
            for launch, (_, source, pointers, _) in zip(launchers, kernels):
                buffers = [x.buffer if x.position is None else given[x.position] for x in pointers]
                launch(buffers, [pointers[n].offset for n in source.offset])

        return replay


if __name__ == "__main__":
    ad.register_backend("small", SmallBackend)
    layer = ad.nn.Sequential(ad.nn.Linear(20, 30), ad.nn.Tanh())
    for compiled in (False, True):
        ad.testing.assert_parity(layer, ad.randn(16, 20), devices=["small"], compiled=compiled)
    print("small:0 agrees with the CPU")
