"""Launches OpenCL kernels, and needs no OpenCL to be built. `_opencl.pyi` documents it."""

ctypedef void *(*create_kernel)(void *, const char *, int *) noexcept nogil
ctypedef int (*set_argument)(void *, unsigned, size_t, const void *) noexcept nogil
ctypedef int (*enqueue_range)(
    void *, void *, unsigned, const size_t *, const size_t *, const size_t *, unsigned, void **, void **
) noexcept nogil
ctypedef int (*on_handle)(void *) noexcept nogil

cdef create_kernel clCreateKernel
cdef set_argument clSetKernelArg
cdef enqueue_range clEnqueueNDRangeKernel
cdef on_handle clReleaseKernel, clFlush


class DriverError(Exception):
    pass


cdef check(int status, str routine):
    if status:
        raise DriverError(status, routine)


def connect(address_of):
    global clCreateKernel, clSetKernelArg, clEnqueueNDRangeKernel, clReleaseKernel, clFlush
    clCreateKernel = <create_kernel><size_t>address_of("clCreateKernel")
    clSetKernelArg = <set_argument><size_t>address_of("clSetKernelArg")
    clEnqueueNDRangeKernel = <enqueue_range><size_t>address_of("clEnqueueNDRangeKernel")
    clReleaseKernel = <on_handle><size_t>address_of("clReleaseKernel")
    clFlush = <on_handle><size_t>address_of("clFlush")


cdef class Kernel:
    cdef void *handle
    cdef unsigned rank
    cdef size_t items[3]
    cdef size_t group[3]

    def __cinit__(self, size_t program, bytes name, arguments, items, group):
        cdef int status
        cdef bytes argument
        if not 1 <= len(items) == len(group) <= 3:
            raise ValueError("a range has one to three dimensions")
        self.rank = len(items)
        for axis in range(self.rank):
            self.items[axis], self.group[axis] = items[axis], group[axis]
        self.handle = clCreateKernel(<void *>program, name, &status)
        check(status, "clCreateKernel")
        for index, argument in enumerate(arguments):
            check(clSetKernelArg(self.handle, index, len(argument), <const char *>argument), "clSetKernelArg")

    def __dealloc__(self):
        if self.handle:
            clReleaseKernel(self.handle)

    cdef launch(self, void *queue, void **event):
        cdef int status
        with nogil:
            status = clEnqueueNDRangeKernel(queue, self.handle, self.rank, NULL, self.items, self.group, 0, NULL, event)
        check(status, "clEnqueueNDRangeKernel")

    def enqueue(self, size_t queue):
        cdef void *event
        self.launch(<void *>queue, &event)
        return <size_t>event


def replay(list kernels, size_t queue, size_t flush):
    cdef Kernel kernel
    cdef size_t count = 0
    for kernel in kernels:
        kernel.launch(<void *>queue, NULL)
        count += 1
        if flush and count % flush == 0:
            check(clFlush(<void *>queue), "clFlush")
