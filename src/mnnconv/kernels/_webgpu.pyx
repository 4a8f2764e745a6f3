"""Records dispatches through wgpu-native, and needs no wgpu to be built. `_webgpu.pyi` documents it."""

import os
import sys

from libc.stdint cimport uint32_t, uint64_t

ctypedef void (*set_pipeline)(void *, void *) noexcept nogil
ctypedef void (*set_bind_group)(void *, uint32_t, void *, size_t, const uint32_t *) noexcept nogil
ctypedef void (*dispatch_workgroups)(void *, uint32_t, uint32_t, uint32_t) noexcept nogil

cdef set_pipeline SetPipeline
cdef set_bind_group SetBindGroup
cdef dispatch_workgroups DispatchWorkgroups

cdef struct string_view:
    const char *data
    size_t length

cdef struct dispatch:
    uint64_t pipeline, bind_group, x, y, z


def connect(address_of):
    global SetPipeline, SetBindGroup, DispatchWorkgroups
    SetPipeline = <set_pipeline><size_t>address_of("wgpuComputePassEncoderSetPipeline")
    SetBindGroup = <set_bind_group><size_t>address_of("wgpuComputePassEncoderSetBindGroup")
    DispatchWorkgroups = <dispatch_workgroups><size_t>address_of("wgpuComputePassEncoderDispatchWorkgroups")


def record(size_t compute_pass, bytes table):
    cdef const dispatch *rows = <const dispatch *><const char *>table
    cdef size_t i, count = len(table) // sizeof(dispatch)
    with nogil:
        for i in range(count):
            SetPipeline(<void *>compute_pass, <void *><size_t>rows[i].pipeline)
            SetBindGroup(<void *>compute_pass, 0, <void *><size_t>rows[i].bind_group, 0, NULL)
            DispatchWorkgroups(<void *>compute_pass, rows[i].x, rows[i].y, rows[i].z)


cdef void on_mapped(int status, string_view message, void *key, void *unused) noexcept with gil:
    mappings[<size_t>key] = status


mappings = {}
ON_MAPPED = <size_t>on_mapped


# The names of a module are cleared at exit, and these are not.
cdef object getpid = os.getpid, is_finalizing = sys.is_finalizing


def release_in(process, release, lock, handle):
    if getpid() == process and not is_finalizing():
        if lock is None:
            release(handle)
        else:
            with lock:
                release(handle)
