"""Launches OpenCL kernels, and needs no OpenCL to be built. `_opencl.pyi` documents it."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int32_t, int64_t, uint64_t

ctypedef void *(*create_kernel)(void *, const char *, int *) noexcept nogil
ctypedef int (*set_argument)(void *, unsigned, size_t, const void *) noexcept nogil
ctypedef int (*enqueue_range)(
    void *, void *, unsigned, const size_t *, const size_t *, const size_t *, unsigned, void **, void **
) noexcept nogil
ctypedef int (*kernel_info)(void *, void *, unsigned, size_t, void *, size_t *) noexcept nogil
ctypedef int (*on_handle)(void *) noexcept nogil

cdef create_kernel clCreateKernel
cdef set_argument clSetKernelArg
cdef enqueue_range clEnqueueNDRangeKernel
cdef kernel_info clGetKernelWorkGroupInfo
cdef on_handle clReleaseKernel, clFlush


class DriverError(Exception):
    pass


cdef check(int status, str routine):
    if status:
        raise DriverError(status, routine)


def connect(address_of):
    global clCreateKernel, clSetKernelArg, clEnqueueNDRangeKernel, clGetKernelWorkGroupInfo, clReleaseKernel, clFlush
    clCreateKernel = <create_kernel><size_t>address_of("clCreateKernel")
    clSetKernelArg = <set_argument><size_t>address_of("clSetKernelArg")
    clEnqueueNDRangeKernel = <enqueue_range><size_t>address_of("clEnqueueNDRangeKernel")
    clGetKernelWorkGroupInfo = <kernel_info><size_t>address_of("clGetKernelWorkGroupInfo")
    clReleaseKernel = <on_handle><size_t>address_of("clReleaseKernel")
    clFlush = <on_handle><size_t>address_of("clFlush")


cdef enum:
    MAX_LANES = 16
    CL_KERNEL_WORK_GROUP_SIZE = 0x11B0
    CL_KERNEL_LOCAL_MEM_SIZE = 0x11B2


def needs(size_t program, bytes name, size_t device):
    cdef int status
    cdef size_t group
    cdef uint64_t local
    cdef void *kernel = clCreateKernel(<void *>program, name, &status)
    check(status, "clCreateKernel")
    status = clGetKernelWorkGroupInfo(kernel, <void *>device, CL_KERNEL_WORK_GROUP_SIZE, sizeof(group), &group, NULL)
    if not status:
        status = clGetKernelWorkGroupInfo(kernel, <void *>device, CL_KERNEL_LOCAL_MEM_SIZE, sizeof(local), &local, NULL)
    clReleaseKernel(kernel)
    check(status, "clGetKernelWorkGroupInfo")
    return group, local


# An integer argument, or a vector of them. Where `sources` is not negative, a lane takes the value of that register.
cdef struct late_argument:
    unsigned index, count
    int32_t lanes[MAX_LANES]
    Py_ssize_t sources[MAX_LANES]


cdef Py_ssize_t source_of(number) except -2:
    return -1 if type(number) is int else getattr(number, "register", -1)


cdef int32_t read_register(const int64_t *registers, Py_ssize_t count, Py_ssize_t source) except? -1:
    if source >= count or registers[source] != <int32_t>registers[source]:
        raise ValueError("a register is missing, or does not fit in 32 bits")
    return <int32_t>registers[source]


cdef class Kernel:
    cdef void *handle
    cdef unsigned rank
    cdef size_t items[3]
    cdef size_t group[3]
    cdef Py_ssize_t item_sources[3]
    cdef late_argument *late
    cdef Py_ssize_t late_count

    def __cinit__(self, size_t program, bytes name, arguments, items, group):
        cdef int status
        if not 1 <= len(items) == len(group) <= 3:
            raise ValueError("a range has one to three dimensions")
        self.rank = len(items)
        for axis in range(self.rank):
            self.group[axis] = group[axis]
            self.item_sources[axis] = source_of(items[axis])
            if self.item_sources[axis] < 0:
                self.items[axis] = items[axis]
        self.handle = clCreateKernel(<void *>program, name, &status)
        check(status, "clCreateKernel")
        late_count = sum([type(argument) is not bytes for argument in arguments])
        self.late = <late_argument *>PyMem_Calloc(late_count + 1, sizeof(late_argument))
        if self.late == NULL:
            raise MemoryError
        for index, argument in enumerate(arguments):
            if type(argument) is bytes:
                check(clSetKernelArg(self.handle, index, len(argument), <const char *>argument), "clSetKernelArg")
            else:
                self.add_late(index, argument)

    cdef add_late(self, unsigned index, numbers):
        if len(numbers) > MAX_LANES:
            raise ValueError(f"a vector has at most {MAX_LANES} lanes")
        cdef late_argument *argument = &self.late[self.late_count]
        cdef unsigned lane
        argument.index, argument.count = index, len(numbers)
        for lane, number in enumerate(numbers):
            argument.sources[lane] = source_of(number)
            if argument.sources[lane] < 0:
                argument.lanes[lane] = number
        self.late_count += 1

    cdef bind(self, const int64_t *registers, Py_ssize_t count):
        cdef late_argument *argument
        cdef unsigned lane, axis
        cdef Py_ssize_t i
        for axis in range(self.rank):
            if self.item_sources[axis] >= 0:
                self.items[axis] = read_register(registers, count, self.item_sources[axis])
        for i in range(self.late_count):
            argument = &self.late[i]
            for lane in range(argument.count):
                if argument.sources[lane] >= 0:
                    argument.lanes[lane] = read_register(registers, count, argument.sources[lane])
            check(clSetKernelArg(self.handle, argument.index, 4 * argument.count, argument.lanes), "clSetKernelArg")

    def __dealloc__(self):
        PyMem_Free(self.late)
        if self.handle:
            clReleaseKernel(self.handle)

    cdef launch(self, void *queue, void **event):
        cdef int status
        with nogil:
            status = clEnqueueNDRangeKernel(queue, self.handle, self.rank, NULL, self.items, self.group, 0, NULL, event)
        if status:
            raise DriverError(status, "clEnqueueNDRangeKernel", self)

    def enqueue(self, size_t queue):
        cdef void *event
        self.launch(<void *>queue, &event)
        return <size_t>event


def bind(list kernels, registers):
    cdef Kernel kernel
    cdef Py_buffer view
    PyObject_GetBuffer(registers, &view, PyBUF_SIMPLE)
    try:
        for kernel in kernels:
            kernel.bind(<const int64_t *>view.buf, view.len // sizeof(int64_t))
    finally:
        PyBuffer_Release(&view)


def replay(list kernels, size_t queue, size_t flush):
    cdef Kernel kernel
    cdef size_t count = 0
    for kernel in kernels:
        kernel.launch(<void *>queue, NULL)
        count += 1
        if flush and count % flush == 0:
            check(clFlush(<void *>queue), "clFlush")
