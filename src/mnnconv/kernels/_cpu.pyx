"""The binding of the CPU engine: it lists the kernel sets and runs commands. `_cpu.pyi` documents it."""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int64_t

cdef extern from "engine/sets.h":
    ctypedef Py_ssize_t isize
    ctypedef void kernel_function()
    ctypedef struct declaration:
        const char *kind
        const char *name
        const char *text
        isize size
        kernel_function *run
    ctypedef struct kernel_set:
        const char *name
        const char *isa
        const declaration *const *table
        bint usable
    bint find_kernel_set(isize index, kernel_set *found)
    bint has_features(int needs)

cdef extern from "engine/system.h":
    isize c_cache_size "cache_size"(int level)
    enum: CPU_SPARE_ADDERS

cdef extern from "engine/program.h":
    enum: MAX_ARGUMENT_BYTES
    ctypedef struct thread_pool
    thread_pool *pool_create(isize size)
    void pool_destroy(thread_pool *pool)
    bint pool_acquire(thread_pool *pool)
    void pool_release(thread_pool *pool)
    ctypedef struct relocation:
        isize position, buffer, offset
    ctypedef struct command:
        kernel_function *run
        const void *arguments
        isize argument_bytes
        const relocation *relocations
        isize relocation_count, items, tasks, scratch_offset, scratch_bytes
    isize run_commands(const command *, isize, char **buffers, thread_pool *, isize threads, double *seconds) nogil

cdef enum:
    NUMBERS_PER_COMMAND = 4  # the items, the tasks, and the offset and the size of the scratch


def kernel_sets():
    cdef kernel_set found
    sets = []
    while find_kernel_set(len(sets), &found):
        sets.append((found.name.decode(), found.isa.decode(), found.usable))
    return sets


def declarations(isize set_index):
    cdef kernel_set found
    cdef const declaration *entry
    if set_index < 0 or not find_kernel_set(set_index, &found):
        raise IndexError(set_index)
    entries = []
    while (entry := found.table[len(entries)]) != NULL:
        entries.append((entry.kind.decode(), entry.name.decode(), entry.text.decode(), entry.size, <size_t>entry.run))
    return entries


def cache_size(int level):
    return c_cache_size(level)


def has_spare_adders():
    return has_features(CPU_SPARE_ADDERS)


def write_record(dict fields, bytearray data, dict values, list late=None):
    pointers = []
    write_fields(fields, data, 0, values, pointers, late)
    return pointers


cdef write_fields(dict fields, char *data, isize start, dict values, list pointers, list late):
    cdef isize offset, i
    cdef Py_UCS4 kind
    for name, value in values.items():
        offset, kind, detail = fields[name]
        offset += start
        if value is None:
            continue
        if kind == "P":
            pointers.append((offset, value))
        elif kind == "R":
            write_fields(detail, data, offset, value, pointers, late)
        elif kind == "C":
            (<isize *>(data + offset))[0] = detail[value]
        elif not detail:
            write_number(kind, data, offset, 0, value, late)
        elif len(value) > detail:
            raise ValueError(f"{name} holds at most {detail} numbers")
        else:
            for i, number in enumerate(value):
                write_number(kind, data, offset, i, number, late)


cdef inline write_number(Py_UCS4 kind, char *data, isize offset, isize index, number, list late):
    if kind == "f":
        (<float *>(data + offset))[index] = number
    elif late is not None and is_late(number):
        late.append((offset + index * sizeof(isize), number))
    else:
        (<isize *>(data + offset))[index] = number


cdef inline bint is_late(number) except -1:
    return type(number) is not int and hasattr(number, "register")


cdef char *address_of(array) except? NULL:
    """Of the first element. It stays valid while the array lives, as NumPy never moves one that is referred to."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    cdef char *address = <char *>view.buf
    PyBuffer_Release(&view)
    return address


cdef void *allocate(size_t count, size_t size) except NULL:
    cdef void *memory = PyMem_Calloc(count + 1, size)
    if memory == NULL:
        raise MemoryError
    return memory


cdef class Pool:
    cdef thread_pool *pool
    cdef readonly isize size

    def __cinit__(self, isize size):
        if size < 1:
            raise ValueError("a pool needs at least one thread")
        self.size = size
        self.pool = pool_create(size)
        if self.pool == NULL:
            raise MemoryError

    def __dealloc__(self):
        if self.pool != NULL:
            pool_destroy(self.pool)


# When sizes are bound, the number at `place` becomes `base` plus the value of a register.
cdef struct patch:
    isize *place
    isize base, source


cdef class Commands:
    cdef command *commands
    cdef patch *patches
    cdef isize patch_count, register_count
    cdef bint unbound
    cdef relocation *relocations
    cdef isize count, buffer_count
    cdef list kept  # what the commands point into

    def __cinit__(self, calls):
        self.count = len(calls)
        self.commands = <command *>allocate(self.count, sizeof(command))
        self.relocations = <relocation *>allocate(sum([len(call.pointers) for call in calls]), sizeof(relocation))
        most_patches = sum([NUMBERS_PER_COMMAND + len(call.pointers) + len(call.late) for call in calls])
        self.patches = <patch *>allocate(most_patches, sizeof(patch))
        self.buffer_count = 1
        self.kept = []
        cdef relocation *unused = self.relocations
        for i, call in enumerate(calls):
            self.fill(&self.commands[<isize>i], call, unused)
            unused += self.commands[<isize>i].relocation_count

    def __dealloc__(self):
        PyMem_Free(self.commands)
        PyMem_Free(self.relocations)
        PyMem_Free(self.patches)

    cdef set(self, isize *place, number, isize base=0):
        if is_late(number):
            self.patches[self.patch_count] = patch(place, base, number.register)
            self.patch_count += 1
            self.register_count = max(self.register_count, number.register + 1)
            self.unbound = True
        else:
            place[0] = base + <isize>number

    cdef fill(self, command *c, call, relocation *relocations):
        cdef bytearray arguments = bytearray(call.arguments)
        cdef char *data = arguments
        cdef isize position
        if len(arguments) > MAX_ARGUMENT_BYTES:
            raise ValueError(f"the arguments of {call.kernel.name} are too large")
        self.kept.append(arguments)
        c.run = <kernel_function *><size_t>call.kernel.address
        c.arguments = data
        c.argument_bytes = len(arguments)
        c.relocations = relocations
        self.set(&c.items, call.items)
        self.set(&c.tasks, call.tasks)
        self.set(&c.scratch_offset, call.scratch_offset)
        self.set(&c.scratch_bytes, call.scratch_bytes)
        for position, number in call.late:
            self.set(<isize *>(data + position), number)
        for position, target, offset in call.pointers:
            if isinstance(target, int):
                relocations[c.relocation_count] = relocation(position, target, 0)
                self.set(&relocations[c.relocation_count].offset, offset)
                c.relocation_count += 1
                self.buffer_count = max(self.buffer_count, target + 1)
            else:
                self.kept.append(target)
                self.set(<isize *>(data + position), offset, <isize>address_of(target))

    def bind(self, registers):
        if registers.itemsize != sizeof(int64_t) or len(registers) < self.register_count:
            raise ValueError(f"the commands need {self.register_count} registers of 64 bits")
        cdef const int64_t *values = <int64_t *>address_of(registers)
        cdef isize i
        for i in range(self.patch_count):
            self.patches[i].place[0] = self.patches[i].base + values[self.patches[i].source]
        self.unbound = False

    def run(self, Pool pool not None, list buffers not None, seconds=None):
        if self.unbound:
            raise ValueError("the commands' sizes are not bound")
        if len(buffers) < self.buffer_count:
            raise ValueError(f"the commands need {self.buffer_count} buffers")
        cdef double *times = NULL if seconds is None else <double *>address_of(seconds)
        cdef char **addresses = <char **>allocate(len(buffers), sizeof(char *))
        cdef thread_pool *threads = NULL
        cdef isize failed, i
        try:
            for i in range(len(buffers)):
                addresses[i] = address_of(buffers[i])
            if pool_acquire(pool.pool):
                threads = pool.pool
            with nogil:
                failed = run_commands(self.commands, self.count, addresses, threads, pool.size, times)
        finally:
            if threads != NULL:
                pool_release(threads)
            PyMem_Free(addresses)
        return None if failed < 0 else failed
