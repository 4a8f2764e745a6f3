"""Writing down launches: the tools that the ops are built from."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

from mnnconv.ir import ops
from mnnconv.runtime.opencl import commands, sources, tuning
from mnnconv.runtime.opencl.choices import Option
from mnnconv.runtime.opencl.commands import Launch, Places
from mnnconv.runtime.opencl.compiler import Variant
from mnnconv.runtime.opencl.memory import Memory, Place
from mnnconv.runtime.opencl.workshop import Workshop
from mnnconv.runtime.planning.tensor import Tensor, merge_axes

MAX_LOOPS = 8  # as in `locate`
NO_CLIP = ops.Clip()
# The sizes of work-group that are tried for a kernel that works with any; the first is the default.
_GROUPS = {"none": (64,), "fast": (64, 128, 256), "wide": (64, 16, 32, 128, 256)}


class Script:
    """The launches of a run; of a "setup", which prepares a constant once; or of a "trial", which is only timed."""

    def __init__(self, shop: Workshop, places: Places, role: Literal["run", "setup", "trial"] = "run") -> None:
        self.shop = shop
        self.places = places
        self.launches: list[Launch] = []
        self._role = role

    def launch(
        self, kernel: str, items: Sequence[int], group: int, defines: Sequence[str] = (), /, **arguments: Any
    ) -> None:
        """`kernel` is "file.name". The first of `items` is rounded up to whole work-groups of `group` items."""
        file, name = kernel.split(".")
        half = self.shop.real == 2 and file != "elementwise"
        variant = Variant(file, (*defines, *["HALF"] * half))
        rounded = (items[0] + -items[0] % group, *items[1:])
        self.launches.append(Launch(variant, name, rounded, (group, *[1] * (len(items) - 1)), arguments))

    @property
    def groups(self) -> list[int]:
        return list(dict.fromkeys(min(size, self.shop.device.largest_group) for size in _GROUPS[self.shop.tuning]))

    def spread(self, kernel: str, items: Sequence[int], defines: Sequence[str] = (), /, **arguments: Any) -> None:
        """Launch a kernel whose items are independent and get their `count`, in work-groups of the best size."""

        def emit(script: Script, group: int) -> None:
            script.launch(kernel, items, group, defines, count=items[0], **arguments)

        self.choose(f"{kernel} {items} {arguments.get('window', '')}", self.groups, emit)

    def choose(self, problem: str, options: Sequence[Option], emit: Callable[[Script, Option], object]) -> Option:
        """Emit the fastest of `options`, or without tuning the first."""
        shop, best = self.shop, options[0]

        def trial(option: Option) -> list[Launch]:
            script = Script(shop, {}, "trial")
            emit(script, option)
            return script.launches

        if len(options) > 1 and shop.tuning != "none" and self._role != "setup":
            best = shop.choices.best(shop.key(problem), options, lambda: tuning.measure(shop, [*map(trial, options)]))
        emit(self, best)
        return best

    def prepare(self, inputs: Sequence[Tensor], form: Hashable, y: Tensor, fill: Callable[[Script], object]) -> Tensor:
        """The new tensor `y`, which `fill` computes from `inputs` in the way that `form` names.

        From constants it is computed now, once for all plans of the model, and otherwise in each run.
        """
        origins = [x.buffer.origin for x in inputs if x.buffer.origin]
        if len(origins) < len(inputs):
            fill(self)
            return y
        views = ((how, x.offset, x.shape, x.strides) for (_, how), x in zip(origins, inputs, strict=True))
        constant, key = y.buffer.origin = origins[0][0], (form, y.shape, y.strides, y.itemsize, *views)
        if self._role != "trial":
            forms = self.shop.constants.setdefault(constant, {})
            if key not in forms:
                forms[key] = self._made(y, fill)
            self.places[y.buffer] = Place(forms[key])
        return y

    def _made(self, y: Tensor, fill: Callable[[Script], object]) -> Memory:
        """The arrays that it is made from stay on the device no longer than it takes."""
        shop, memory = self.shop, Memory(self.shop.device, y.buffer.size)
        setup = Script(shop, self.places | {y.buffer: Place(memory)}, "setup")
        fill(setup)
        for buffer in {tensor.buffer for launch in setup.launches for tensor in launch.tensors()} - setup.places.keys():
            if buffer.array is not None:
                setup.places[buffer] = Place(commands.upload(shop, buffer.array))
        for command in commands.link(shop, setup.launches, setup.places):
            command.enqueue(shop.queue)
        return memory

    def copy(self, x: Tensor, y: Tensor) -> None:
        """y = x, broadcast. Between elements of different sizes it converts."""
        if y.size:
            self.compute("keep", [x], y)

    def compute(
        self,
        operation: str,
        operands: Sequence[Tensor],
        y: Tensor,
        clip: ops.Clip = NO_CLIP,
        function: str = "identity",
        alpha: float = 0,
        signed: bool = False,
    ) -> None:
        """y = function(clip(operation(*operands))), by the names in elementwise.cl. `signed` says so of bytes."""
        views = {"y": y, **{name: x.broadcast(y.shape) for name, x in zip("abc", operands, strict=False)}}
        formats = [-1 if signed and x.itemsize == 1 else x.itemsize for x in views.values()]
        numbers = sources.constants("elementwise")
        rare = numbers[operation] >= numbers["mod"] or numbers[function] >= numbers["expm1"]
        settings = {"operation": operation, "low": clip.low, "high": clip.high, "function": function, "alpha": alpha}
        self.spread("elementwise.map", (y.size,), ["RARE"] * rare, formats=formats, **settings, **walk(views))


def loops(shape: Sequence[int], counter: str = "sizes", /, **strides: Sequence[int]) -> dict[str, Any]:
    """The arguments of `locate` for several views of one shape, to visit them in row-major order."""
    merged = merge_axes(shape, *strides.values())
    steps = {f"{name}_strides": [loop[i] for loop in merged] for i, name in enumerate(strides, 1)}
    return {counter: [loop[0] for loop in merged[:-1]], **steps}


def walk(views: dict[str, Tensor]) -> dict[str, Any]:
    """Views of one shape with their loops, which follow the memory of `y`."""
    y, order = views["y"], views["y"].order
    return views | loops([y.shape[i] for i in order], **{k: [x.strides[i] for i in order] for k, x in views.items()})


def divide_up(total: int, size: int) -> int:
    return math.ceil(total / size)
