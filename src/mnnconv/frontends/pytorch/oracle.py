"""Exported programs in PyTorch. Each node calls PyTorch's own op as it stands in the file, with nothing decomposed.

The file is read as the frontend reads it, so no code in it runs here either.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mnnconv import files
from mnnconv.frontends import state
from mnnconv.frontends.oracles import require
from mnnconv.frontends.pytorch.ops.numbers import memory_order
from mnnconv.frontends.pytorch.program import Body, Meta, Node, Program, Ref, hints, names_in, substituted
from mnnconv.frontends.pytorch.reader import read
from mnnconv.frontends.pytorch.schedule import Schedule, functional
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.subgraph import OUTPUT, STEM, Cut
from mnnconv.ir import inverse

torch = require("torch", "torch")

from mnnconv.frontends.pytorch import pinning  # noqa: E402
from mnnconv.frontends.pytorch.operators import dtype_of, function_of, literal  # noqa: E402

# A cast from half precision or from a GPU made a copy. Here it has nothing to do, and would return its argument.
_CASTS = ("aten.to", "aten.type_as")


def run(
    path: Path, inputs: Mapping[str, np.ndarray], outputs: Sequence[str], selection: Selection
) -> dict[str, np.ndarray]:
    """An output that the program does not have is left out of the result."""
    program = read(path)
    given = {program.tensor_named(name).name: array for name, array in inputs.items()}
    piece = _Piece(program, outputs, given, pinned=True)
    arrays = {name: given.get(name, program.weights.get(name)) for name in piece.inputs}
    with torch.no_grad():
        results = piece.run({name: _tensor(array, program.body.metas[name]) for name, array in arrays.items()})
    initial = {state.initial_name(name): array for name, array in program.weights.items()}
    return {name: _array(y) for name, y in results.items()} | {
        name: initial[name] for name in outputs if name in initial
    }


def extract(path: Path, cut: Cut) -> Path:
    """The piece is exported anew, so that PyTorch itself writes the file."""
    program = read(path)
    renamed = {program.tensor_named(name).name: name for name in cut.inputs}
    piece, metas = _Piece(program, [cut.output], renamed, pinned=False), program.body.metas
    taken = {name: renamed[name] for name in piece.inputs if name in renamed}
    stored = {name: program.weights.get(name) for name in piece.inputs if name not in taken}
    constants = {name: _tensor(x if x is None else cut.weights(x), metas[name]) for name, x in stored.items()}

    def forward(_: object, **inputs: Any) -> dict[str, Any]:
        """Copies keep the piece's changes in place from becoming state."""
        tensors = constants | {name: inputs[cut.renamed[old]] for name, old in taken.items()}
        copies = {name: x.clone() if isinstance(x, torch.Tensor) else x for name, x in tensors.items()}
        return {OUTPUT: piece.run(copies)[cut.output]}

    examples = {cut.renamed[old]: _tensor(np.zeros(cut.inputs[old].sizes), metas[name]) for name, old in taken.items()}
    exported = torch.export.export(type("Reproducer", (torch.nn.Module,), {"forward": forward})(), (), examples)
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)  # which has paths of this machine
    target = cut.folder / f"{STEM}.pt2"
    with files.writing(target) as file:
        torch.export.save(exported, file)
    return target


class _Piece:
    """The nodes between some tensors of a program. `inputs` are those that it reads and does not compute."""

    def __init__(self, program: Program, outputs: Sequence[str], given: Any, *, pinned: bool) -> None:
        self._metas, self._pinned = program.body.metas, pinned
        held = {state.next_name(x): Ref(program.updates.get(x, x)) for x in program.held}
        final = {**held, **program.outputs}
        self._final = {name: final[name] for name in outputs if name in final}
        inner = {name: program.tensor_named(name).name for name in outputs if name not in final}
        self._inner = {name: tensor for name, tensor in inner.items() if tensor in program.body.metas}
        wanted = [*names_in(list(self._final.values())), *self._inner.values()]
        self._nodes = Schedule(program.body.nodes, given).needed(wanted)
        computed = {y for node in self._nodes for y in node.outputs if y not in given}
        read = dict.fromkeys([*(name for node in self._nodes for name in node.reads), *wanted])
        self.inputs = [name for name in read if name not in computed]

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """An inner tensor is taken as it was computed, and an output as it is in the end."""
        values, wanted = dict(inputs), set(self._inner.values())
        copies = {name: _copy(x) for name, x in inputs.items() if name in wanted}
        last_reads = {name: node for node in self._nodes for name in node.reads}
        kept = set(names_in(list(self._final.values())))
        for node in self._nodes:
            self._step(node, values, self._metas)
            copies |= {y: _copy(values[y]) for y in node.outputs if y in wanted and y not in copies}
            for name in set(node.reads) - kept:
                if last_reads[name] is node:
                    del values[name]
        results = {name: values[y.name] if isinstance(y, Ref) else y for name, y in self._final.items()}
        return results | {name: copies[tensor] for name, tensor in self._inner.items()}

    def _step(self, node: Node, values: dict[str, Any], metas: Mapping[str, Meta]) -> None:
        def actual(x: Any) -> Any:
            if isinstance(x, Body):
                return partial(self._subgraph, x, single=node.op == "higher_order.while_loop" and x is node.inputs[0])
            return values[x.name] if isinstance(x, Ref) else literal(x)

        function, arguments = function_of(node), substituted(node.inputs, actual)
        keywords = {key: substituted(x, actual) for key, x in node.attributes.items()}
        if self._pinned and (formula := pinning.FORMULAS.get(functional(node.op))):
            results = pinning.pinned(function, formula, arguments[0], keywords)
        elif node.op == "aten.view" and "size" in keywords:  # strides may differ from those on the exporting device
            results = arguments[0].reshape(keywords["size"])
        else:
            results = function(*arguments, **keywords)
        if node.op in _CASTS and metas[node.inputs[0].name] != metas[node.outputs[0]]:
            results = results.clone()
        for name, y in zip(node.outputs, torch.utils._pytree.tree_leaves(results), strict=False):
            values.setdefault(name, y)

    def _subgraph(self, body: Body, *arguments: Any, single: bool) -> Any:
        values = dict(zip(body.inputs, arguments, strict=True))
        for node in Schedule(body.nodes).needed(names_in(body.outputs)):
            self._step(node, values, body.metas)
        results = tuple(values[y.name] if isinstance(y, Ref) else y for y in body.outputs)
        return results[0] if single else results


def _tensor(array: np.ndarray | None, meta: Meta) -> Any:
    """In its recorded dtype and order in memory. An input that the cut reads only for its type is zeros."""
    x = torch.tensor(np.zeros(hints(meta.sizes)) if array is None else array).to(dtype_of(meta.dtype))
    if meta.number is not None:
        return x.item()
    order = memory_order(meta)
    return x.permute(order).contiguous().permute(inverse(order)) if order else x


def _copy(x: Any) -> Any:
    return x.clone() if isinstance(x, torch.Tensor) else x


def _array(y: Any) -> np.ndarray:
    return np.array(y.numpy(force=True) if isinstance(y, torch.Tensor) else y, order="C")
