"""Recording kernel launches, with the tuning of each."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice
from typing import Any, Literal

from mnnconv.ir import F32, I8, ops
from mnnconv.ir.symbolic import hint, round_up, unguarded
from mnnconv.runtime.gpu import commands, tuning
from mnnconv.runtime.gpu.choices import Option
from mnnconv.runtime.gpu.commands import Launch, Places
from mnnconv.runtime.gpu.context import DeviceContext
from mnnconv.runtime.gpu.driver import Memory, Variant
from mnnconv.runtime.gpu.formula import Formula, source
from mnnconv.runtime.gpu.memory import Place
from mnnconv.runtime.planning.fusion import NO_CLIP
from mnnconv.runtime.planning.view import View, merge_axes
from mnnconv.runtime.planning.weights import origin_of

MAX_LOOPS = 8  # as in `locate`
_ANY_FORMAT = ("elementwise.map", "elementwise.gather")  # one program serves both precisions
_LARGE = 1 << 19  # elements, from which vec4s save enough to be worth compiling a program
# The sizes of work-group that are tried for a kernel that works with any; the first is the default.
_GROUPS = {"none": (64,), "fast": (64, 128, 256), "wide": (64, 16, 32, 128, 256)}


class Script:
    """The launches of a run; of a "setup", which prepares a constant once; or of a "trial", which is only timed."""

    def __init__(self, context: DeviceContext, places: Places, role: Literal["run", "setup", "trial"] = "run") -> None:
        self.context = context
        self.places = places
        self.launches: list[Launch] = []
        self._role = role

    def launch(
        self, kernel: str, items: Sequence[int], group: int, defines: Sequence[str] = (), /, **arguments: Any
    ) -> None:
        """`kernel` is "file.name". The first of `items` is rounded up to whole work-groups of `group` items."""
        file, name = kernel.split(".")
        if self.context.float_dtype != F32 and kernel not in _ANY_FORMAT:
            defines = [*defines, "HALF"]
        variant = Variant(file, tuple(defines))
        rounded = (round_up(items[0], group), *items[1:])
        self.launches.append(Launch(variant, name, rounded, group, arguments))

    @property
    def groups(self) -> list[int]:
        return list(
            dict.fromkeys(min(size, self.context.device.largest_group) for size in _GROUPS[self.context.tuning])
        )

    def launch_tuned(self, kernel: str, items: Sequence[int], defines: Sequence[str] = (), /, **arguments: Any) -> None:
        """Launch a kernel whose items are independent and get their `count`, in work-groups of the best size."""

        def emit(script: Script, group: int) -> None:
            script.launch(kernel, items, group, defines, count=items[0], **arguments)

        self.choose(f"{kernel} {items} {arguments.get('window', '')}", self.groups, emit)

    def choose(
        self,
        problem: str,
        options: Sequence[Option],
        emit: Callable[[Script, Option], object],
        spares: Callable[[], Iterable[Option]] = tuple,
    ) -> Option:
        """Emit the fastest of `options`, or without tuning the first.

        Those with a kernel that the device has refused are passed over. If all are, one of `spares` steps in.
        """
        context = self.context

        def trial(option: Option) -> list[Launch]:
            script = Script(context, {}, "trial")
            emit(script, option)
            return script.launches

        def measure() -> list[float]:
            with unguarded():
                return tuning.measure(context, [trial(option) for option in options])

        def runs(option: Option) -> bool:
            with unguarded():
                return not any(launch.built in context.refused for launch in trial(option))

        if context.refused:
            options = list(filter(runs, options)) or list(islice(filter(runs, spares()), 1)) or options[:1]
        best = options[0]
        if len(options) > 1 and context.tuning != "none" and self._role != "setup":
            best = context.choices.best(context.key(problem), options, measure)
        emit(self, best)
        return best

    def prepare(self, inputs: Sequence[View], form: Hashable, y: View, fill: Callable[[Script], object]) -> View:
        """The new tensor `y`, which `fill` computes from `inputs` in the way that `form` names.

        From constants it is computed now, once for all plans of the model, and otherwise in each run.
        """
        origin = y.buffer.origin = origin_of(inputs, (form, y.shape, y.strides, y.dtype))
        if origin is None:
            fill(self)
        elif self._role != "trial":
            weights = self.context.weights
            self.places[y.buffer] = Place(weights.get(origin) or weights.put(origin, self._made(y, fill)))
        return y

    def _made(self, y: View, fill: Callable[[Script], object]) -> Memory:
        """Compute `y` now. The constants that it is made from are freed on the device afterwards."""
        context, memory = self.context, self.context.allocate(y.buffer.size)
        setup = Script(context, self.places | {y.buffer: Place(memory)}, "setup")
        fill(setup)
        for buffer in {tensor.buffer for launch in setup.launches for tensor in launch.tensors()} - setup.places.keys():
            if buffer.array is not None:
                setup.places[buffer] = Place(context.upload(buffer.array))
        calls, _ = commands.link(context, setup.launches, setup.places)
        context.driver.commands(calls).launch()
        return memory

    def copy(self, x: View, y: View) -> None:
        """y = x, broadcast. Between elements of different sizes it converts."""
        if y.size:
            self.compute("keep", [x], y)

    def compute(
        self,
        operation: str,
        operands: Sequence[View],
        y: View,
        clip: ops.Clip = NO_CLIP,
        function: str = "identity",
        alpha: float = 0,
    ) -> None:
        """y = function(clip(operation(*operands))), by the names in formula.cl."""
        self.evaluate(Formula(operation, tuple(x.broadcast(y.shape) for x in operands), clip, function, alpha), y)

    def evaluate(self, formula: Formula, y: View) -> None:
        """One program serves all single operations. Others, and large ones that can go by vec4s, get their own."""
        large = self._role != "setup" and hint(y.size) >= _LARGE and formula.joins_others(y)
        if large or not formula.is_single:
            defines, arguments, count, lanes = source(formula, y, y.order)
            if lanes > 1 or not formula.is_single:
                self.launch_tuned("elementwise.evaluate", (count,), defines, y=y, **arguments)
                return
        views = {"y": y, **dict(zip("abc", formula.views(), strict=False))}
        settings = {"operation": formula.operation, "function": formula.function, "alpha": formula.alpha}
        settings |= {"low": formula.clip.low, "high": formula.clip.high}
        settings |= {"formats": [element_format(x) for x in views.values()], **walk(views)}
        self.launch_tuned("elementwise.map", (y.size,), ["RARE"] if formula.is_rare else [], **settings)

    def formula_of(self, x: View) -> tuple[Formula, View] | None:
        """If `x` has yet to be computed: its formula, and `x` in the shape of that, which may have more axes."""
        return None

    def take_over(self, x: View, stores: bool) -> None:
        """The next launch computes the formula of `x`. If it `stores` all of its buffer, no other has to."""


def element_format(x: View) -> int:
    """How `read_word` and `write_word` in elementwise.cl know a dtype."""
    return -1 if x.dtype == I8 else x.itemsize


def loops(shape: Sequence[int], counter: str = "sizes", /, **strides: Sequence[int]) -> dict[str, Any]:
    """The arguments of `locate` for several views of one shape, to visit them in row-major order."""
    merged = merge_axes(shape, *strides.values())
    steps = {f"{name}_strides": [loop[i] for loop in merged] for i, name in enumerate(strides, 1)}
    return {counter: [loop[0] for loop in merged[:-1]], **steps}


def walk(views: dict[str, View]) -> dict[str, Any]:
    """Views of one shape with their loops, which follow the memory of `y`."""
    y, order = views["y"], views["y"].order
    return views | loops([y.shape[i] for i in order], **{k: [x.strides[i] for i in order] for k, x in views.items()})
