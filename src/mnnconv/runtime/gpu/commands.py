"""Turns launches, which name tensors, into commands: kernels with all their arguments set."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mnnconv.ir.symbolic import Deferred, hints, is_symbolic
from mnnconv.runtime.gpu.context import DeviceContext
from mnnconv.runtime.gpu.memory import Place, Pool, capacity
from mnnconv.runtime.gpu.opencl import sources
from mnnconv.runtime.gpu.opencl.compiler import Variant
from mnnconv.runtime.gpu.opencl.memory import Memory
from mnnconv.runtime.gpu.opencl.queue import Kernel
from mnnconv.runtime.planning.arena import Lifetime
from mnnconv.runtime.planning.view import Buffer, View

Places = dict[Buffer, Place]
Tables = dict[Deferred, Memory]
_LANES = {"int": 1, "int2": 2, "int4": 4, "int8": 8}


@dataclass(frozen=True, slots=True)
class Launch:
    """`arguments` go by the parameters' names. Those left out are zero or null, and a short vector ends in zeros.

    A tensor gives both a pointer and its `_at`. A string is a member of an enumeration. A kernel writes only `y`,
    and in `gather` the fault.
    """

    variant: Variant
    kernel: str
    items: tuple[int, ...]
    group: tuple[int, ...]
    arguments: Mapping[str, Any]

    @property
    def parameters(self) -> dict[str, str]:
        return sources.parameters(self.variant.file, self.kernel)

    def tensors(self) -> Iterator[View]:
        return (value for value in self.arguments.values() if isinstance(value, View))


@dataclass(frozen=True, slots=True)
class Command:
    kernel: Kernel
    reads_images: bool
    memories: list[Memory]  # a kernel does not keep its arguments alive


def link(context: DeviceContext, launches: Sequence[Launch], places: Places) -> tuple[list[Command], Tables]:
    """`places` has the buffers that outlive a run. Constants are uploaded, and the rest share the pool.

    It also gives the memory of the tables that must be filled whenever sizes are bound.
    """
    places, tables = dict(places), Tables()
    for buffer in {
        tensor.buffer: None for launch in launches for tensor in launch.tensors() if tensor.buffer not in places
    }:
        if buffer.array is not None:
            places[buffer] = Place(_resident(context, buffer))
        elif buffer.table:
            if buffer.table not in tables:
                tables[buffer.table] = Memory(context.device, capacity(context.device, buffer.size))
            places[buffer] = Place(tables[buffer.table])
    places |= share(context.pool, launches, places, partial(capacity, context.device))
    return make_commands(context, launches, places), tables


def _resident(context: DeviceContext, buffer: Buffer) -> Memory:
    assert buffer.array is not None
    if buffer.origin is None:
        return context.queue.upload(buffer.array)
    return context.weights.get(buffer.origin) or context.weights.put(buffer.origin, context.queue.upload(buffer.array))


def share(pool: Pool, launches: Sequence[Launch], placed: Places, room: Callable[[int], int]) -> Places:
    """Places in `pool` for the buffers that have none. `room` gives the bytes to allocate for a size."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for step, launch in enumerate(launches):
        for tensor in launch.tensors():
            if tensor.buffer not in placed:
                first.setdefault(tensor.buffer, step)
                last[tensor.buffer] = step
    memories = pool.assign([Lifetime(room(buffer.size), step, last[buffer]) for buffer, step in first.items()])
    return dict(zip(first, map(Place, memories), strict=True))


def make_commands(
    context: DeviceContext, launches: Sequence[Launch], places: Places, trial: bool = False
) -> list[Command]:
    """In a `trial`, symbolic sizes have their present values. Otherwise they wait to be bound."""
    variants = [launch.variant for launch in launches]
    for i, launch in enumerate(launches):
        if _reads_images(context, launch, places):
            variants[i] = Variant(launch.variant.file, (*launch.variant.defines, "IMAGE"))
    context.compiler.load(variants)
    commands = []
    for launch, variant in zip(launches, variants, strict=True):
        program, images = context.compiler.handle(variant), "IMAGE" in variant.defines
        arguments = list(_arguments(launch, places, images, trial))
        items = hints(launch.items) if trial else launch.items
        kernel = Kernel(program, launch.kernel.encode(), arguments, items, launch.group)
        memories = [places[tensor.buffer].memory for tensor in launch.tensors()]
        commands.append(Command(kernel, images, memories))
    return commands


def _reads_images(context: DeviceContext, launch: Launch, places: Places) -> bool:
    """Whether a launch reads through images. Each must be within the device's limit, and not be its output too."""
    if not context.images:
        return False
    read = [
        places[launch.arguments[name].buffer].memory
        for name, kind in launch.parameters.items()
        if kind == "VEC4_SOURCE"
    ]
    written = places[launch.arguments["y"].buffer].memory if "y" in launch.arguments else None
    limit = context.device.largest_image * 4 * context.float_dtype.itemsize
    return bool(read) and all(memory.size <= limit and memory is not written for memory in read)


def _arguments(launch: Launch, places: Places, images: bool, trial: bool) -> Iterator[bytes | list[int]]:
    parameters, values = launch.parameters, dict(launch.arguments)
    assert values.keys() <= parameters.keys(), values.keys() - parameters.keys()
    for name, tensor in launch.arguments.items():
        if isinstance(tensor, View):
            values[f"{name}_at"] = start = places[tensor.buffer].offset // tensor.itemsize + tensor.offset
            assert f"{name}_at" in parameters or start == 0, f"{name} must start its buffer"
    for name, kind in parameters.items():
        value = values.get(name)
        if isinstance(value, View):
            memory = places[value.buffer].memory
            handle = memory.image(value.itemsize) if images and kind == "VEC4_SOURCE" else memory.buffer
            yield struct.pack("P", handle.int_ptr)
        elif kind == "pointer":
            yield struct.pack("P", 0)
        elif kind == "float":
            yield np.float32(value or 0).tobytes()
        else:
            if isinstance(value, str):
                value = sources.constants(launch.variant.file)[value]
            numbers = list(value) if isinstance(value, tuple | list) else [0 if value is None else value]
            numbers += [0] * (_LANES[kind] - len(numbers))
            late = not trial and is_symbolic(*numbers)
            yield numbers if late else struct.pack(f"{_LANES[kind]}i", *hints(numbers))
