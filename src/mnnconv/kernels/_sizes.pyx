"""Runs the instructions of a tape of sizes. `_sizes.pyi` documents it."""

from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport INT64_MIN, int64_t

cdef extern from *:
    bint add_overflows "__builtin_add_overflow"(int64_t, int64_t, int64_t *)
    bint multiply_overflows "__builtin_mul_overflow"(int64_t, int64_t, int64_t *)

# As `Opcode` in ir/tape.py.
cdef enum:
    INPUT, CONSTANT, EXTERNAL, ADD, MULTIPLY, FLOOR_DIVIDE, MODULO, MINIMUM, MAXIMUM, EQUAL, UNEQUAL, LESS, AT_LEAST

cdef struct instruction:
    int64_t opcode, a, b


cdef inline bint compute(int64_t opcode, int64_t a, int64_t b, int64_t *result) except -1:
    """Whether the instruction has a result, or its guard holds. Division is Python's, which rounds down."""
    if opcode == ADD:
        return not add_overflows(a, b, result)
    if opcode == MULTIPLY:
        return not multiply_overflows(a, b, result)
    if opcode == EQUAL:
        return a == b
    if opcode == UNEQUAL:
        return a != b
    if opcode == LESS:
        return a < b
    if opcode == AT_LEAST:
        return a >= b
    if opcode == MINIMUM:
        result[0] = min(a, b)
    elif opcode == MAXIMUM:
        result[0] = max(a, b)
    elif b == 0 or a == INT64_MIN:
        return False
    else:
        result[0] = a // b if opcode == FLOOR_DIVIDE else a % b
    return True


cdef class Program:
    cdef instruction *instructions
    cdef Py_ssize_t count

    def __cinit__(self, instructions):
        cdef Py_ssize_t i
        self.count = len(instructions)
        self.instructions = <instruction *>PyMem_Calloc(self.count + 1, sizeof(instruction))
        if self.instructions == NULL:
            raise MemoryError
        for i, (opcode, a, b) in enumerate(instructions):
            if opcode >= ADD and not (0 <= a < i and 0 <= b < i):
                raise ValueError("an instruction reads a register that is not filled yet")
            self.instructions[i] = instruction(opcode, a, b)

    def __dealloc__(self):
        PyMem_Free(self.instructions)

    def run(self, tuple inputs not None, registers, Py_ssize_t start, Py_ssize_t stop):
        cdef Py_buffer view
        PyObject_GetBuffer(registers, &view, PyBUF_WRITABLE)
        try:
            if not 0 <= start <= stop <= min(self.count, view.len // <Py_ssize_t>sizeof(int64_t)):
                raise IndexError("there are no such registers")
            return self.fill(inputs, <int64_t *>view.buf, start, stop)
        finally:
            PyBuffer_Release(&view)

    cdef bint fill(self, tuple inputs, int64_t *values, Py_ssize_t start, Py_ssize_t stop) except -1:
        cdef instruction *step
        cdef Py_ssize_t i
        for i in range(start, stop):
            step = &self.instructions[i]
            if step.opcode == INPUT:
                values[i] = inputs[step.a][step.b]
            elif step.opcode == CONSTANT:
                values[i] = step.a
            elif step.opcode != EXTERNAL and not compute(step.opcode, values[step.a], values[step.b], &values[i]):
                return False
        return True
