"""Planning around the kernels that a device turns out not to run.

Only building a kernel shows its own limits, and kernels are built together once a plan is complete. So a plan that
meets a refusal is made again, and `Script.choose` then passes over the ways that need that kernel.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from mnnconv.ir.symbolic import hints
from mnnconv.runtime.gpu.context import DeviceContext
from mnnconv.runtime.gpu.driver import Call, RefusedError

Plan = TypeVar("Plan")


def avoiding(context: DeviceContext, plan: Callable[[], Plan]) -> Plan:
    """Where a kernel is too large and has no alternative, the whole model gets smaller work-groups."""
    while True:
        known = len(context.refused)
        try:
            return plan()
        except RefusedError as error:
            kernel, refusal = error.args
            context.refused[kernel] = refusal
            if len(context.refused) > known:
                continue
            if not 0 < refusal.smaller_group < context.device.largest_group:
                raise
            context.device = replace(context.device, largest_group=refusal.smaller_group)


def try_new_kernels(context: DeviceContext, calls: Sequence[Call]) -> None:
    """Launch one work-group of each, so that a refusal comes while the plan can still change.

    Whatever they write, a run writes again before it is read.
    """
    if context.driver.refuses_launches:
        new = {call.kernel: call for call in calls if call.kernel not in context.launched}
        context.driver.commands([_first_group(call) for call in new.values()]).launch()
        context.launched |= new.keys()


def _first_group(call: Call) -> Call:
    present = {name: list(hints(value)) for name, value in call.arguments.items() if isinstance(value, list)}
    items = (call.kernel.group, 1, 1)[: len(call.items)]
    packed = {name: array("i", lanes).tobytes() for name, lanes in present.items()}
    return replace(call, items=items, arguments={**call.arguments, **packed})
