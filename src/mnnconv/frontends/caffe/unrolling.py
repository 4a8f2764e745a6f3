"""LSTM and RNN layers written out step by step in plain layers, as Caffe itself runs them. OpenCV has only those."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from mnnconv.frontends.caffe.net import Blob, CaffeLayer
from mnnconv.frontends.caffe.prototxt import Block, Quoted
from mnnconv.frontends.oracles import SourceError

#: The states of each recurrent layer, in the order of its bottoms and tops.
STATES = {"LSTM": ("h", "c"), "RNN": ("h",)}


def state_names(layer: CaffeLayer) -> list[str]:
    return [f"{layer.name}/{state}" for state in STATES.get(layer.type, ())]


class Unroller:
    """Every blob between the new layers is a matrix, with a row for each sequence."""

    def __init__(self, blobs: Mapping[CaffeLayer, Sequence[np.ndarray]], fed: Mapping[Blob, np.ndarray]) -> None:
        self._blobs, self._fed = blobs, fed
        self._layers: list[Block] = []
        #: Those of the new layers, by name.
        self.weights: dict[str, Sequence[np.ndarray]] = {}

    def unroll(self, layer: CaffeLayer, bottoms: Sequence[Quoted]) -> tuple[list[Block], list[Quoted]]:
        """The layers that stand for `layer`, and its tops among theirs."""
        if layer.bottoms[1] not in self._fed:
            raise SourceError(f"OpenCV can run the {layer.type} layer {layer.name!r} only if its markers are an input")
        first = len(self._layers)
        steps, batch = self._fed[layer.bottoms[1]].shape
        tops = self._recur(layer, steps, batch, *bottoms)
        return self._layers[first:], tops[: len(layer.tops)]

    def _recur(self, layer: CaffeLayer, steps: int, batch: int, *bottoms: Quoted) -> list[Quoted]:
        """The output, then the last states. A layer has as many initial states as it gives last ones."""
        x, markers, *rest = bottoms
        split = len(rest) - (len(layer.tops) - 1)
        statics, initial = rest[:split], rest[split:]
        w, bias, *others = self._blobs[layer]
        static_terms = [self._dense(self._reshape(each, batch, -1), others.pop(0)) for each in statics]
        r, *output_weights = others
        size = r.shape[-1]
        states = [self._reshape(state, batch, size) for state in initial]
        outputs = []
        for x_step, marker in zip(self._steps(x, steps, batch), self._steps(markers, steps, batch), strict=True):
            keep = self._dense(marker, np.ones((size, 1), np.float32))
            states = [self._product(state, keep) for state in states]
            past_terms = [self._dense(states[0], r)] if states else []
            gates = self._sum(self._dense(x_step, w, bias), *static_terms, *past_terms)
            if layer.type == "LSTM":
                states = self._lstm_step(gates, states[1:])
                outputs.append(states[0])
            else:
                states = [self._one("TanH", gates)]
                outputs.append(self._one("TanH", self._dense(states[0], *output_weights)))
        joined = self._one("Concat", *outputs, axis=0)
        return [self._reshape(joined, steps, batch, size), *(self._reshape(y, 1, batch, size) for y in states)]

    def _lstm_step(self, gates: Quoted, previous_cell: Sequence[Quoted]) -> list[Quoted]:
        *sums, candidate = self._add("Slice", [gates], 4, {"axis": 1})
        input_gate, forget, output_gate = (self._one("Sigmoid", total) for total in sums)
        added = self._product(input_gate, self._one("TanH", candidate))
        cell = self._sum(added, *(self._product(forget, c) for c in previous_cell))
        return [self._product(output_gate, self._one("TanH", cell)), cell]

    def _steps(self, x: Quoted, steps: int, batch: int) -> list[Quoted]:
        rows = self._reshape(x, steps * batch, -1)
        return [rows] if steps == 1 else self._add("Slice", [rows], steps, {"axis": 0})

    def _reshape(self, x: Quoted, *dims: int) -> Quoted:
        return self._one("Reshape", x, shape={"dim": list(dims)})

    def _dense(self, x: Quoted, w: np.ndarray, *bias: np.ndarray) -> Quoted:
        y = self._one("InnerProduct", x, num_output=w.shape[-2], bias_term="true" if bias else "false")
        self.weights[self._layers[-1]["name"][0]] = [w, *bias]
        return y

    def _sum(self, *terms: Quoted) -> Quoted:
        return terms[0] if len(terms) == 1 else self._one("Eltwise", *terms, operation="SUM")

    def _product(self, a: Quoted, b: Quoted) -> Quoted:
        return self._one("Eltwise", a, b, operation="PROD")

    def _one(self, kind: str, *bottoms: Quoted, **parameters: object) -> Quoted:
        return self._add(kind, bottoms, 1, parameters)[0]

    def _add(self, kind: str, bottoms: Sequence[Quoted], count: int, parameters: Mapping[str, object]) -> list[Quoted]:
        name = f"unrolled/{len(self._layers)}"
        tops = [Quoted(f"{name}/{i}") for i in range(count)]
        block: Block = {"name": [Quoted(name)], "type": [Quoted(kind)], "bottom": list(bottoms), "top": tops}
        if parameters:
            prefix = "inner_product" if kind == "InnerProduct" else kind.lower()
            block[f"{prefix}_param"] = [{key: [value] for key, value in parameters.items()}]
        self._layers.append(block)
        return tops
