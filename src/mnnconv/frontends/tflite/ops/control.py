"""Ops that run subgraphs, and variables that a subgraph sets once."""

from __future__ import annotations

from collections.abc import Sequence

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.tflite.table import known, translates
from mnnconv.frontends.tflite.translator import Translator
from mnnconv.ir import Const, Value, branch, loop
from mnnconv.ir.types import require


@translates("IF")
def conditional(
    condition: Value, *arguments: Value, then_subgraph_index: int, else_subgraph_index: int, translator: Translator
) -> Sequence[Value]:
    return branch(
        condition,
        lambda: translator.call(then_subgraph_index, arguments),
        lambda: translator.call(else_subgraph_index, arguments),
    )


@translates("WHILE")
def repeat(*initial: Value, cond_subgraph_index: int, body_subgraph_index: int, translator: Translator) -> list[Value]:
    """What the body hands on untouched, such as weights, is read from outside the loop and stays constant."""
    graph = translator.subgraph(body_subgraph_index)
    require(len(graph.inputs) == len(graph.outputs) == len(initial), "the body does not fit the loop's variables")
    changing = [i for i, (given, taken) in enumerate(zip(graph.inputs, graph.outputs, strict=True)) if given != taken]

    def variables(carried: Sequence[Value]) -> list[Value]:
        current = dict(zip(changing, carried, strict=True))
        return [current.get(i, x) for i, x in enumerate(initial)]

    def goes_on(values: Sequence[Value]) -> Value:
        (answer,) = translator.call(cond_subgraph_index, values)
        return answer

    def body(_: Value, *carried: Value) -> tuple[Value, list[Value], list[Value]]:
        results = translator.call(body_subgraph_index, variables(carried))
        return goes_on(results), [results[i] for i in changing], []

    return variables(loop(None, goes_on(initial), [initial[i] for i in changing], body))


# The decomposition defines the op; its name and attributes only help a delegate to recognise it.
@translates("STABLEHLO_COMPOSITE", ignores=("name", "version", "composite_attributes", "composite_attributes_format"))
def composite(*arguments: Value, decomposition_subgraph_index: int, translator: Translator) -> list[Value]:
    return translator.call(decomposition_subgraph_index, arguments)


@translates("VAR_HANDLE")
def var_handle(*, container: bytes | None = None, shared_name: bytes | None = None, translator: Translator) -> Value:
    return Const(translator.handles.setdefault((container or b"", shared_name or b""), len(translator.handles)))


@translates("CALL_ONCE")
def call_once(*, init_subgraph_index: int, translator: Translator) -> list[Value]:
    return translator.run(init_subgraph_index, {}, (), every=True)


@translates("ASSIGN_VARIABLE")
def assign_variable(handle: Value, value: Value, *, translator: Translator) -> list[Value]:
    translator.variables[known(handle, "a variable that is")[0]] = value
    return []


@translates("READ_VARIABLE")
def read_variable(handle: Value, *, translator: Translator) -> Value:
    """A variable that only the model's initializer assigns is a constant."""
    (number,) = known(handle, "a variable that is")
    if number not in translator.variables:
        _initialize(translator)
    require(number in translator.variables, "it reads a variable that nothing assigns")
    return translator.variables[number]


def _initialize(translator: Translator) -> None:
    operators = [(i, operator) for i, graph in enumerate(translator.model.subgraphs) for operator in graph.operators]
    initializers = [op.options["init_subgraph_index"] for _, op in operators if op.kind == "CALL_ONCE"]
    if any(op.kind == "ASSIGN_VARIABLE" and i not in initializers for i, op in operators):
        raise UnsupportedError("variables that change from call to call; export the state as inputs and outputs")
    for number in initializers:
        call_once(init_subgraph_index=number, translator=translator)
