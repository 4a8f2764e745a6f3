"""Turns the markers around int8 islands into annotations.

Stock propagates an annotation across a reshape, a ReLU, a pooling or a resize, and would then round and clip floats
that must stay as they are. So where such an op touches an island, a fence is put between them: a product with 1, which
propagates no annotation, and runs in float because the 1 has none.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from copy import copy

import numpy as np

from mnnconv.schema import tables as t
from mnnconv.schema.blobs import to_blob
from mnnconv.schema.int8.grid import Grid
from mnnconv.schema.int8.layers import describe
from mnnconv.schema.int8.markers import ENTER, LEAVE, RESULT

_COMPUTING = frozenset({"Convolution", "ConvolutionDepthwise", "BinaryOp"})
# Ops that propagate no annotation, and stay in float unless every tensor that they touch has one.
_FENCES = _COMPUTING | {"Input", "UnaryOp", "Scale", "PReLU", "LayerNorm"}
_ALWAYS_INT8 = ("ABS", "NEG", "SIGN")


def annotate(net: t.Net) -> t.Net:
    if any(op.type == RESULT for op in net.oplists):
        _Annotator(net).run()
    return net


class _Annotator:
    def __init__(self, net: t.Net) -> None:
        self.net = net
        self.makers = {index: op for op in net.oplists for index in op.outputIndexes}
        self.readers: dict[int, list[t.Op]] = defaultdict(list)
        for op in net.oplists:
            for index in op.inputIndexes:
                self.readers[index].append(op)
        edges = set(net.outputName)
        self.outputs = {index for index, name in enumerate(net.tensorName) if name in edges}
        self.resizable = any(isinstance(op.main, t.Input) and -1 in op.main.dims for op in net.oplists)
        self.infos: dict[int, t.TensorQuantInfo] = {}
        #: The tensor that stands for the output of each marker that is dropped.
        self.merged: dict[int, int] = {}

    def run(self) -> None:
        for op in self.net.oplists:
            self._spread(op)
        # A ReLU runs in int8 only if both sides share one annotation object, so its input gets it by propagation.
        relu_inputs = {op.inputIndexes[0] for op in self.net.oplists if op.type == "ReLU"} & set(self.infos)
        for op in self.net.oplists:
            if op.type == RESULT or (op.type == LEAVE and self._needs_no_fence_after(op)):
                self._merge(op)
            elif op.type == ENTER and self._needs_no_fence_before(op):
                self.infos[op.inputIndexes[0]] = self.infos[op.outputIndexes[0]]
                self._merge(op)
        self._finish({index: info for index, info in self.infos.items() if index not in relu_inputs})

    def _spread(self, op: t.Op) -> None:
        """Annotate the tensors of an island, those of the reshapes and conversions that lowering added included."""
        if op.type in (ENTER, RESULT):
            assert isinstance(op.main, t.TensorQuantInfo)
            self.infos[op.outputIndexes[0]] = info = op.main
            while op.type not in (ENTER, *_COMPUTING, "UnaryOp"):
                self.infos[op.inputIndexes[0]] = info
                op = self.makers[op.inputIndexes[0]]
            if isinstance(op.main, t.Convolution2D):
                before, after = Grid.read(self.infos[op.inputIndexes[0]]), Grid.read(info)
                assert before
                assert after
                describe(op.main, before, after)
        elif self._moves_within_island(op):
            infos = [self.infos[index] for index in op.inputIndexes if index in self.infos]
            widest = t.TensorQuantInfo(**vars(infos[0]))
            adds_zeros = op.type == "Padding" or (op.type == "Concat" and len(infos) < len(op.inputIndexes))
            widest.min, widest.max = (-128, 127) if adds_zeros else _range(infos)
            self.infos.update(dict.fromkeys(op.outputIndexes, widest))

    def _moves_within_island(self, op: t.Op) -> bool:
        """That includes the product with 1 by which the emitter keeps stock from merging two moves."""
        inside = [index in self.infos for index in op.inputIndexes]
        if op.type == "BinaryOp":
            return inside == [True, False]
        return op.type not in (LEAVE, "Shape", "UnaryOp", *_COMPUTING) and inside[:1] == [True]

    def _needs_no_fence_after(self, op: t.Op) -> bool:
        index = op.outputIndexes[0]
        fenced = index not in self.outputs and all(reader.type in _FENCES for reader in self.readers[index])
        return fenced and not (self.resizable and self._shares_conversion(op))

    def _shares_conversion(self, leave: t.Op) -> bool:
        """Whether a float op would read the conversion that stock has inserted for an earlier one.

        From 3.3.0 on a resize frees that conversion, and only convolutions and binary ops look for the new one.
        """
        readers = self.readers[leave.outputIndexes[0]]
        others = [op for op in self.readers[leave.inputIndexes[0]] if op is not leave]
        guards = [op for op in others if op.type == "BinaryOp" and self._moves_within_island(op)]
        converted_too = guards or any(op.type == LEAVE for op in others)
        return any(op.type not in _COMPUTING for op in (readers if converted_too else readers[1:]))

    def _needs_no_fence_before(self, op: t.Op) -> bool:
        index = op.inputIndexes[0]
        maker = self.makers[index]
        if maker.type not in _FENCES or len(self.readers[index]) > 1 or index in self.outputs:
            return False
        if isinstance(maker.main, t.UnaryOp) and maker.main.opType not in _ALWAYS_INT8:
            return True
        return maker.type == "Input" or any(self.merged.get(i, i) not in self.infos for i in maker.inputIndexes)

    def _merge(self, op: t.Op) -> None:
        self.merged[op.outputIndexes[0]] = self.merged.get(op.inputIndexes[0], op.inputIndexes[0])

    def _finish(self, infos: dict[int, t.TensorQuantInfo]) -> None:
        net, names = self.net, list(self.net.tensorName)
        for dropped, kept in self.merged.items():
            if self.makers[dropped].type == RESULT and not names[dropped].endswith(f"/{RESULT}"):
                names[kept] = names[dropped]
        ops = [op for op in net.oplists if self.merged.keys().isdisjoint(op.outputIndexes)]
        if fences := [op for op in ops if op.type in (ENTER, LEAVE)]:
            name, taken = "one", {*names, *(op.name for op in ops)}
            while name in taken:
                name += "'"
            one = t.Op(type="Const", main=to_blob(np.ones((), np.float32)), name=name, outputIndexes=[len(names)])
            ops.insert(ops.index(fences[0]), one)
            names.append(name)
            for op in fences:
                op.type, op.main = "BinaryOp", t.BinaryOp(opType="MUL", T="DT_FLOAT")
                op.inputIndexes = [*op.inputIndexes, *one.outputIndexes]
        ops = self._with_own_constants(ops, names)
        places = {index: place for place, index in enumerate(i for op in ops for i in op.outputIndexes)}
        for op in ops:
            op.inputIndexes = [places[self.merged.get(index, index)] for index in op.inputIndexes]
            op.outputIndexes = [places[index] for index in op.outputIndexes]
        net.oplists, net.tensorName = ops, [names[index] for index in places]
        net.extraTensorDescribe = [t.TensorDescribe(index=places[i], quantInfo=infos[i]) for i in places if i in infos]

    def _with_own_constants(self, ops: list[t.Op], names: list[str]) -> list[t.Op]:
        """On Arm at low precision an op with an annotated result runs in float32, so it may share no float constant.

        `float16.fallback` says why. The copies are added to `names`.
        """
        constants = {op.outputIndexes[0]: op for op in ops if op.type == "Const"}
        readers = Counter(index for op in ops for index in op.inputIndexes)
        result = []
        for op in ops:
            inputs = list(op.inputIndexes)
            if op.type == "BinaryOp" and op.outputIndexes[0] in self.infos:
                for position, index in enumerate(inputs):
                    if index in constants and index not in self.infos and readers[index] > 1:
                        readers[index] -= 1
                        name, inputs[position] = f"{names[index]}/copy{len(names)}", len(names)
                        blob = copy(constants[index].main)
                        result.append(t.Op(type="Const", main=blob, name=name, outputIndexes=[len(names)]))
                        names.append(name)
            op.inputIndexes = inputs
            result.append(op)
        return result


def _range(infos: list[t.TensorQuantInfo]) -> tuple[float, float]:
    return min(info.min for info in infos), max(info.max for info in infos)
