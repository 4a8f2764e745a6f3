"""Ops that run subgraphs, and resource variables, which those pass in and out like any other value."""

from __future__ import annotations

from collections.abc import Sequence

from mnnconv.frontends.tflite.table import known, translates
from mnnconv.frontends.tflite.translator import Translator
from mnnconv.frontends.tflite.variables import ASSIGN, READ, key_of
from mnnconv.ir import Const, Value, branch, loop
from mnnconv.ir.types import require


class _Assigned:
    """The variables that some subgraphs may assign."""

    def __init__(self, translator: Translator, *numbers: int) -> None:
        self._translator = translator
        self._variables = sorted(translator.resources.assigned_in(numbers))

    def get(self) -> list[Value]:
        return list(map(self._translator.held, self._variables))

    def update(self, values: Sequence[Value]) -> list[Value]:
        """Takes the variables from the end of `values`, and gives the rest."""
        count = len(values) - len(self._variables)
        self._translator.variables.update(zip(self._variables, values[count:], strict=True))
        return list(values[:count])


@translates("IF")
def conditional(
    condition: Value, *arguments: Value, then_subgraph_index: int, else_subgraph_index: int, translator: Translator
) -> Sequence[Value]:
    assigned = _Assigned(translator, then_subgraph_index, else_subgraph_index)
    before = assigned.get()

    def run(number: int) -> list[Value]:
        assigned.update(before)
        return [*translator.call(number, arguments), *assigned.get()]

    return assigned.update(branch(condition, lambda: run(then_subgraph_index), lambda: run(else_subgraph_index)))


@translates("WHILE")
def repeat(*initial: Value, cond_subgraph_index: int, body_subgraph_index: int, translator: Translator) -> list[Value]:
    """What the body hands on untouched, such as weights, is read from outside the loop and stays constant."""
    graph = translator.subgraph(body_subgraph_index)
    require(len(graph.inputs) == len(graph.outputs) == len(initial), "the body does not fit the loop's variables")
    changing = [i for i, (given, taken) in enumerate(zip(graph.inputs, graph.outputs, strict=True)) if given != taken]
    assigned = _Assigned(translator, cond_subgraph_index, body_subgraph_index)

    def variables(carried: Sequence[Value]) -> list[Value]:
        current = dict(zip(changing, assigned.update(carried), strict=True))
        return [current.get(i, x) for i, x in enumerate(initial)]

    def goes_on(values: Sequence[Value]) -> Value:
        (answer,) = translator.call(cond_subgraph_index, values)
        return answer

    def body(_: Value, *carried: Value) -> tuple[Value, list[Value], list[Value]]:
        results = translator.call(body_subgraph_index, variables(carried))
        return goes_on(results), [*(results[i] for i in changing), *assigned.get()], []

    return variables(loop(None, goes_on(initial), [*(initial[i] for i in changing), *assigned.get()], body))


# The decomposition defines the op; its name and attributes only help a delegate to recognise it.
@translates("STABLEHLO_COMPOSITE", ignores=("name", "version", "composite_attributes", "composite_attributes_format"))
def composite(*arguments: Value, decomposition_subgraph_index: int, translator: Translator) -> list[Value]:
    return translator.call(decomposition_subgraph_index, arguments)


@translates("VAR_HANDLE")
def var_handle(*, container: bytes | None = None, shared_name: bytes | None = None, translator: Translator) -> Value:
    return Const(translator.resources.keys.index(key_of(container, shared_name)))


@translates("CALL_ONCE", ignores=["init_subgraph_index"])
def call_once() -> list[Value]:
    """The translator runs a model's initializers when it first needs a variable."""
    return []


@translates(ASSIGN)
def assign_variable(handle: Value, value: Value, *, translator: Translator) -> list[Value]:
    (variable,) = known(handle, "a variable that is")
    translator.variables[variable] = value
    translator.assigned.add(variable)
    return []


@translates(READ)
def read_variable(handle: Value, *, translator: Translator) -> Value:
    return translator.held(*known(handle, "a variable that is"))
