"""The edges of the graph: its inputs and outputs, and the state that becomes more of both."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence

from mnnconv.errors import UnsupportedError
from mnnconv.files import PathLike
from mnnconv.frontends import state
from mnnconv.frontends.outline import Outline, Step
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.tflite import storage
from mnnconv.frontends.tflite.model import ABSENT, Model, Operator
from mnnconv.frontends.tflite.reader import read
from mnnconv.frontends.tflite.translator import Translator
from mnnconv.frontends.tflite.variables import READ
from mnnconv.ir import F32, Graph, Type, Value

log = logging.getLogger(__name__)


def load(path: PathLike, selection: Selection) -> Graph:
    """The selected signature, or else the model's first subgraph, which is what LiteRT's `invoke` runs.

    Variables that change become inputs and outputs. So do the states of recurrent layers if a layer takes one step a
    call, or if the selection names one. Otherwise each run takes whole sequences, and starts from zeros.
    """
    model = read(path).with_signature(selection.signature)
    _warn_of_other_signatures(model, selection)
    graph, translator = model.subgraphs[0], Translator(model)
    states = {*graph.states, *translator.resources.names}
    selection.check_names({*graph.indices, *states, *map(state.next_name, states), *map(state.initial_name, states)})
    named_outputs = [name for name in selection.outputs if name in graph.indices]
    fed, taken = graph.ends([name for name in selection.inputs if name not in states], named_outputs)
    operators = [graph.operators[position] for position in translator.resources.needed(0, fed, taken)]
    fed += [index for index in graph.inputs if index not in fed and any(index in op.inputs for op in operators)]

    inputs = _inputs(translator, fed, taken, selection)
    selection.check_shapes_used([*(x.name for x in inputs.values()), *states])
    outputs = _outputs(translator, inputs, taken)
    recurrent = _recurrent_states(translator, {*selection.inputs, *selection.outputs} - set(named_outputs))
    variables = _variables(translator, operators, selection)
    converted = Graph(inputs.values(), outputs)
    if recurrent or variables:
        converted = _with_states(translator, inputs, taken, recurrent, variables)
    selection.check_shapes_used([x.name for x in converted.inputs])
    return converted


def outline(path: PathLike, selection: Selection) -> Outline:
    graph = read(path).with_signature(selection.signature).subgraphs[0]
    chosen = ([name for name in names if name in graph.indices] for names in (selection.inputs, selection.outputs))
    fed, taken = graph.ends(*chosen)

    def names(indices: Sequence[int]) -> list[str]:
        return [graph.tensors[index].name for index in indices if index != ABSENT]

    operators = (graph.operators[position] for position in graph.between(fed, taken)[0])
    steps = [Step((), names(op.inputs), names(op.outputs)) for op in operators]
    return Outline({graph.tensors[index].name: graph.tensors[index].signature for index in fed}, names(taken), steps)


def _inputs(translator: Translator, fed: Sequence[int], taken: Sequence[int], selection: Selection) -> dict[int, Value]:
    tensors, dtypes = translator.subgraph(0).tensors, {}
    for index in (*fed, *taken):
        with translator.collector.node(tensors[index].name, "tensor"):
            dtypes[index] = storage.edge_dtype(tensors[index])
    if narrow := [repr(tensors[index].name) for index in dtypes if tensors[index].type in storage.SIXTEEN_BITS]:
        log.warning("MNN has no 16-bit tensors, so %s keep their values as int32", ", ".join(narrow))
    inputs = {}
    for index in fed:
        tensor = tensors[index]
        shape = selection.shape_of(tensor.name, tensor.signature or None) or ()
        inputs[index] = Value(Type(dtypes.get(index, F32), shape), tensor.name)
    return inputs


def _outputs(translator: Translator, inputs: Mapping[int, Value], taken: Sequence[int]) -> dict[str, Value]:
    tensors = translator.subgraph(0).tensors
    try:
        results = translator.run(0, {index: storage.entered(tensors[index], x) for index, x in inputs.items()}, taken)
    except UnsupportedError as error:
        raise UnsupportedError([*translator.collector.problems, *error.problems]) from None
    translator.collector.check()
    pairs = zip((tensors[index] for index in taken), results, strict=True)
    return {tensor.name: y.astype(storage.edge_dtype(tensor)) for tensor, y in pairs}


def _recurrent_states(translator: Translator, named: set[str]) -> dict[int, Value]:
    """An input for each state tensor of a recurrent layer, if they are to be carried from run to run."""
    states = {name: index for name, index in translator.subgraph(0).states.items() if index in translator.states}
    if translator.takes_single_steps or any(name in named or state.next_name(name) in named for name in states):
        return {index: Value(translator.states[index].type, name) for name, index in states.items()}
    if states:
        log.warning(
            "each run starts its sequences from zero states, as LiteRT does after reset_all_variables(); "
            "to continue them from run to run, add --inputName %s",
            next(iter(states)),
        )
    return {}


def _variables(translator: Translator, operators: Sequence[Operator], selection: Selection) -> dict[int, Value]:
    """An input for each resource variable that `operators` have changed, or that the selection names."""
    resources = translator.resources
    is_read = resources.accessed(0, operators, READ)
    inputs = {}
    for name, variable in resources.names.items():
        tensor = resources.contents(variable)
        if tensor and (variable in translator.assigned or name in selection.inputs):
            first, last = (storage.real(tensor, x) for x in (translator.initial(variable), translator.held(variable)))
            kind = first.type.union(last.type)
            inputs[variable] = Value(Type(kind.dtype, selection.shape_of(name, kind.shape) or ()), name)
        elif variable in is_read & resources.changed_elsewhere:
            log.warning("the variable %r, which another signature assigns, is constant unless --inputName has it", name)
    return inputs


def _with_states(
    first: Translator,
    inputs: Mapping[int, Value],
    taken: Sequence[int],
    recurrent: Mapping[int, Value],
    variables: Mapping[int, Value],
) -> Graph:
    """The model translated again, from the inputs for its states. They are real numbers, even if quantized."""
    translator, tensors = Translator(first.model), first.subgraph(0).tensors
    contents = {variable: tensor for variable in variables if (tensor := first.resources.contents(variable))}
    for index, x in recurrent.items():
        translator.states[index] = storage.real(tensors[index], storage.stored(tensors[index], x))
    for variable, x in variables.items():
        translator.variables[variable] = storage.stored(contents[variable], x)
    results = _outputs(translator, inputs, [*taken, *recurrent])
    outputs = {tensors[index].name: results[tensors[index].name] for index in taken}
    outputs |= {state.next_name(x.name): translator.states[index] for index, x in recurrent.items()}
    outputs |= {state.next_name(x.name): storage.real(contents[i], translator.held(i)) for i, x in variables.items()}
    initial = state.initial_outputs({x.name: storage.real(contents[i], first.initial(i)) for i, x in variables.items()})
    states = [*recurrent.values(), *variables.values()]
    state.announce([x.name for x in states], initial)
    return Graph([*inputs.values(), *states], outputs | initial)


def _warn_of_other_signatures(model: Model, selection: Selection) -> None:
    others = [name for name, number in model.signatures.items() if number != 0]
    if others and selection.signature is None:
        log.warning("only the first signature is converted; --signature chooses %s", " or ".join(map(repr, others)))
