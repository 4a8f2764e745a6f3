"""Resource variables: which operators read and assign them, and so which assignments a part of a model needs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

from mnnconv.frontends.tflite.model import Model, Operator, TFLiteTensor

READ, ASSIGN = "READ_VARIABLE", "ASSIGN_VARIABLE"
_CALLEES = (
    "then_subgraph_index", "else_subgraph_index", "cond_subgraph_index", "body_subgraph_index",
    "decomposition_subgraph_index",
)  # fmt: skip

#: A variable's container and shared name.
Key = tuple[bytes, bytes]


def key_of(container: bytes | None = None, shared_name: bytes | None = None) -> Key:
    return container or b"", shared_name or b""


class Variables:
    """A variable goes by its position in `keys`, which is also the value of its handle."""

    def __init__(self, model: Model) -> None:
        self._model = model
        made = [
            ((number, op.outputs[0]), key_of(op.options.get("container"), op.options.get("shared_name")))
            for number, op in self._operators()
            if op.kind == "VAR_HANDLE" and op.outputs
        ]
        self.keys = list(dict.fromkeys(key for _, key in made))
        self._handles = {tensor: self.keys.index(key) for tensor, key in made}

    def _operators(self) -> Iterator[tuple[int, Operator]]:
        return ((number, op) for number, graph in enumerate(self._model.subgraphs) for op in graph.operators)

    @cached_property
    def names(self) -> dict[str, int]:
        """Each variable by its shared name, with a number appended if that is another's or a tensor's."""
        taken = {tensor.name for tensor in self._model.subgraphs[0].tensors if tensor.type != "RESOURCE"}
        names: dict[str, int] = {}
        for variable, (_, shared_name) in enumerate(self.keys):
            name = shared_name.decode("utf-8", "replace") or "variable"
            while name in taken or name in names:
                name += f"_{variable}"
            names[name] = variable
        return names

    @cached_property
    def initializers(self) -> list[int]:
        once = (op.options.get("init_subgraph_index", -1) for _, op in self._operators() if op.kind == "CALL_ONCE")
        return list(dict.fromkeys(once))

    @cached_property
    def initialized(self) -> set[int]:
        return self.assigned_in(self.initializers)

    @cached_property
    def changed(self) -> set[int]:
        """Those that a call of the model may assign."""
        return self.assigned_in([0])

    @cached_property
    def changed_elsewhere(self) -> set[int]:
        """Those that only a call of another signature assigns."""
        return self.assigned_in(self._model.signatures.values()) - self.changed

    def assigned_in(self, numbers: Iterable[int]) -> set[int]:
        graphs = self._model.subgraphs
        return set[int]().union(
            *(self.accessed(n, graphs[n].operators, ASSIGN) for n in numbers if 0 <= n < len(graphs))
        )

    def contents(self, variable: int) -> TFLiteTensor | None:
        """A tensor that is read from it, or else one that is assigned to it, which gives its type and its scale."""
        for kind, position in (READ, 0), (ASSIGN, -1):
            for number, op in self._operators():
                indices = op.outputs if kind == READ else op.inputs
                if op.kind == kind and op.inputs and indices and self._handles.get((number, op.inputs[0])) == variable:
                    return self._model.subgraphs[number].tensors[indices[position]]
        return None

    def accessed(self, number: int, operators: Iterable[Operator], kind: str) -> set[int]:
        """What these operators of a subgraph, and those that they call, may read or assign, as `kind` says."""
        found: set[int] = set()
        pending, seen = [(number, op) for op in operators], {number}
        for number, op in pending:
            if op.kind == kind and op.inputs:
                handle = self._handles.get((number, op.inputs[0]))
                found.update(range(len(self.keys)) if handle is None else [handle])
            for callee in {op.options.get(key, -1) for key in _CALLEES} - seen:
                if 0 <= callee < len(self._model.subgraphs):
                    seen.add(callee)
                    pending += [(callee, inner) for inner in self._model.subgraphs[callee].operators]
        return found

    def needed(self, number: int, inputs: Collection[int], outputs: Collection[int]) -> list[int]:
        """The positions of the operators that lead to `outputs`, and of those that assign a variable that matters.

        In a cut of the main graph, a variable matters if one of those operators reads it. Otherwise each does.
        """
        graph = self._model.subgraphs[number]
        if not self.keys:
            return graph.between(inputs, outputs)[0]
        is_whole = number != 0 or (set(graph.outputs) <= set(outputs) and set(inputs) <= set(graph.inputs))
        assigned = [self.accessed(number, [op], ASSIGN) for op in graph.operators]
        matter = set(range(len(self.keys)) if is_whole else ())
        while True:
            positions = graph.between(inputs, outputs, [i for i, each in enumerate(assigned) if each & matter])[0]
            read = self.accessed(number, (graph.operators[i] for i in positions), READ)
            if read <= matter:
                return positions
            matter |= read
