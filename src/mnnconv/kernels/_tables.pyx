"""Reads the tables of a FlatBuffer. `_tables.pyi` documents it. Numbers are little-endian, as is the processor."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int8_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy

from numpy import frombuffer

cdef enum:
    OFFSET_BYTES = 4
    MAX_FIELDS = 128

cdef union word:
    int8_t i8
    uint8_t u8
    uint16_t u16
    int32_t i32
    uint32_t u32
    int64_t i64
    float f32

# The bytes that the fields of one table take.
cdef struct spans:
    int count
    int64_t starts[MAX_FIELDS]
    int64_t ends[MAX_FIELDS]


class DamagedError(Exception):
    pass


class OutsideError(Exception):
    pass


cdef occupy(spans *taken, int64_t start, int64_t size):
    for i in range(taken.count):
        if start < taken.ends[i] and taken.starts[i] < start + size:
            raise DamagedError("the fields of a table overlap")
    if taken.count == MAX_FIELDS:
        raise TypeError(f"a table is declared with over {MAX_FIELDS} fields")
    taken.starts[taken.count], taken.ends[taken.count] = start, start + size
    taken.count += 1


cdef class Reader:
    cdef object data, fields
    cdef Py_buffer view
    cdef int64_t bytes_left, tables_left, max_depth

    def __cinit__(self, data, fields, int64_t max_tables, int64_t max_depth):
        PyObject_GetBuffer(data, &self.view, PyBUF_SIMPLE)
        self.data, self.fields = data, fields
        # Offsets may share a target, which would let a small file describe an enormous net.
        self.bytes_left = 2 * <int64_t>self.view.len
        self.tables_left, self.max_depth = max_tables, max_depth

    def __dealloc__(self):
        PyBuffer_Release(&self.view)

    def root(self, cls):
        return self.value(cls, 0, 0)

    cdef const char *address(self, int64_t position, int64_t size) except NULL:
        """Every read goes through here."""
        if position < 0 or position + size > self.view.len:
            raise OutsideError
        return <const char *>self.view.buf + position

    cdef word load(self, int64_t position, int64_t size) except *:
        cdef word loaded
        memcpy(&loaded, self.address(position, size), size)
        return loaded

    cdef value(self, kind, int64_t position, int64_t depth):
        """What a field or an element at `position` holds or points at. `depth` tables enclose it."""
        if is_scalar(kind):
            return self.scalar(kind, position)
        position += self.load(position, OFFSET_BYTES).u32
        if kind is str:
            return self.string(position)
        if isinstance(kind, type):
            return self.table(kind, position, depth)
        if kind.form == "array":
            return frombuffer(self.data, kind.dtype, self.length(position, kind.dtype.itemsize), position + 4)
        element = kind.element
        cdef int64_t i, size = size_of(element)
        return [self.value(element, position + 4 + i * size, depth) for i in range(self.length(position, size))]

    cdef scalar(self, kind, int64_t position):
        cdef word loaded = self.load(position, kind.size)
        cdef Py_UCS4 code = kind.code
        if code == "f":
            return loaded.f32
        if code == "?":
            return loaded.u8 != 0
        cdef int64_t number
        if code == "b":
            number = loaded.i8
        elif code == "B":
            number = loaded.u8
        elif code == "i":
            number = loaded.i32
        elif code == "I":
            number = loaded.u32
        else:
            number = loaded.i64
        return kind.held(number) if kind.names else number

    cdef string(self, int64_t position):
        cdef int64_t length = self.length(position, 1), end = position + 4 + length
        if end == self.view.len or self.load(end, 1).u8:
            raise DamagedError("a string has no end")
        return PyUnicode_DecodeUTF8(self.address(position + 4, length), length, "replace")

    cdef int64_t length(self, int64_t position, int64_t itemsize) except -1:
        """Of a vector that lies within the data."""
        cdef int64_t count = self.load(position, 4).u32
        self.address(position + 4, count * itemsize)
        self.bytes_left -= count * itemsize
        if position % 4 or self.bytes_left < 0:
            raise DamagedError("its vectors are misaligned or overlap")
        return count

    cdef table(self, cls, int64_t position, int64_t depth):
        self.tables_left -= 1
        self.bytes_left -= OFFSET_BYTES
        if depth > self.max_depth or self.tables_left < 0:
            raise DamagedError("its tables are too many or nested too deeply")
        cdef int64_t vtable = position - self.load(position, 4).i32
        cdef int64_t vtable_size = self.load(vtable, 2).u16
        cdef int64_t slot, place, size
        cdef spans taken
        taken.count = 0
        present = {}
        for field in self.fields(cls):
            slot = field.slot
            if not (place := self.place(vtable, vtable_size, slot)):
                continue
            kind = field.kind
            size = size_of(kind)
            self.address(position + place, size)
            occupy(&taken, place, size)
            if not isinstance(kind, type) and kind.form == "union":
                kind = kind.member(self.tag(kind.tag, position, self.place(vtable, vtable_size, slot - 1), &taken))
                if not isinstance(kind, type):
                    present[field.name] = kind
                    continue
            present[field.name] = self.value(kind, position + place, depth + 1)
        table = cls.__new__(cls)
        table.__dict__ = present
        return table

    cdef int64_t place(self, int64_t vtable, int64_t vtable_size, int64_t slot) except -1:
        """Where a field lies in its table, or 0 if it is absent."""
        cdef int64_t entry = 4 + 2 * slot
        return self.load(vtable + entry, 2).u16 if entry + 2 <= vtable_size else 0

    cdef tag(self, kind, int64_t table, int64_t place, spans *taken):
        if not place:
            return kind.held(0)
        occupy(taken, place, kind.size)
        return self.scalar(kind, table + place)


cdef bint is_scalar(kind) except -1:
    return not isinstance(kind, type) and kind.form == "scalar"


cdef int64_t size_of(kind) except -1:
    """The bytes that a value takes in its table or its vector."""
    return kind.size if is_scalar(kind) else OFFSET_BYTES
