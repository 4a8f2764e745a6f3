"""Turns launches, which name tensors, into calls, which name buffers, and those into commands."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mnnconv.ir.symbolic import Deferred, hints, is_symbolic
from mnnconv.runtime.gpu import sources
from mnnconv.runtime.gpu.context import DeviceContext
from mnnconv.runtime.gpu.driver import Call, Kernel, Memory, RefusedError, Variant
from mnnconv.runtime.gpu.memory import Place, Pool, capacity
from mnnconv.runtime.planning.arena import Lifetime
from mnnconv.runtime.planning.view import Buffer, View

Places = dict[Buffer, Place]
Tables = dict[Deferred, Memory]


@dataclass(frozen=True, slots=True)
class Launch:
    """`arguments` go by the parameters' names. Those left out are zero or null, and a short vector ends in zeros.

    A tensor gives both a pointer and its `_at`. A string is a member of an enumeration. A kernel writes only `y`,
    and in `gather` the fault.
    """

    variant: Variant
    kernel: str
    items: tuple[int, ...]
    group: int
    arguments: Mapping[str, Any]

    @property
    def parameters(self) -> dict[str, str]:
        return sources.parameters(self.variant.file, self.kernel)

    @property
    def built(self) -> Kernel:
        """What the driver builds for it, unless it reads images."""
        return Kernel(self.variant, self.kernel, self.group)

    def tensors(self) -> Iterator[View]:
        return (value for value in self.arguments.values() if isinstance(value, View))


def link(context: DeviceContext, launches: Sequence[Launch], places: Places) -> tuple[list[Call], Tables]:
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
                tables[buffer.table] = context.allocate(capacity(context.device, buffer.size))
                context.driver.clear(tables[buffer.table], tables[buffer.table].size)
            places[buffer] = Place(tables[buffer.table])
    places |= share(context, context.pool, launches, places, partial(capacity, context.device))
    calls = make_calls(context, launches, places)
    if refused := context.driver.build(calls):
        context.refused |= refused
        raise RefusedError(*next(iter(refused.items())))
    return calls, tables


def _resident(context: DeviceContext, buffer: Buffer) -> Memory:
    assert buffer.array is not None
    if buffer.origin is None:
        return context.upload(buffer.array)
    return context.weights.get(buffer.origin) or context.weights.put(buffer.origin, context.upload(buffer.array))


def share(
    context: DeviceContext, pool: Pool, launches: Sequence[Launch], placed: Places, room: Callable[[int], int]
) -> Places:
    """Places in `pool` for the buffers that have none. `room` gives the bytes to allocate for a size."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for step, launch in enumerate(launches):
        for tensor in launch.tensors():
            if tensor.buffer not in placed:
                first.setdefault(tensor.buffer, step)
                last[tensor.buffer] = step
    lifetimes = [Lifetime(room(buffer.size), step, last[buffer]) for buffer, step in first.items()]
    memories = pool.assign(lifetimes, context.allocate)
    return dict(zip(first, map(Place, memories), strict=True))


def make_calls(context: DeviceContext, launches: Sequence[Launch], places: Places, trial: bool = False) -> list[Call]:
    """In a `trial`, symbolic sizes have their present values. Otherwise they wait to be bound."""
    calls = []
    for launch in launches:
        kernel, variant = launch.built, launch.variant
        if _reads_images(context, launch, places):
            with_images = kernel._replace(variant=Variant(variant.file, (*variant.defines, "IMAGE")))
            kernel = kernel if with_images in context.refused else with_images
        arguments = dict(zip(launch.parameters, _arguments(launch, places, trial), strict=True))
        items = hints(launch.items) if trial else launch.items
        calls.append(Call(kernel, items, arguments, launch.arguments))
    return calls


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


def _arguments(launch: Launch, places: Places, trial: bool) -> Iterator[Memory | bytes | list[int] | None]:
    parameters, values = launch.parameters, dict(launch.arguments)
    assert values.keys() <= parameters.keys(), values.keys() - parameters.keys()
    for name, tensor in launch.arguments.items():
        if isinstance(tensor, View):
            values[f"{name}_at"] = start = places[tensor.buffer].offset // tensor.itemsize + tensor.offset
            assert f"{name}_at" in parameters or start == 0, f"{name} must start its buffer"
    for name, kind in parameters.items():
        value = values.get(name)
        if isinstance(value, View):
            yield places[value.buffer].memory
        elif kind == "pointer":
            yield None
        elif kind == "float":
            yield np.float32(value or 0).tobytes()
        else:
            if isinstance(value, str):
                value = sources.constants(launch.variant.file)[value]
            numbers = list(value) if isinstance(value, tuple | list) else [0 if value is None else value]
            numbers += [0] * (sources.LANES[kind] - len(numbers))
            late = not trial and is_symbolic(*numbers)
            yield numbers if late else struct.pack(f"{sources.LANES[kind]}i", *hints(numbers))
