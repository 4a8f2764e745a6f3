"""A quantizer for torchao that rounds what an int8 file rounds, on the grids that calibration finds.

The IR of the same program says where that is.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import fx
from torchao.quantization.pt2e import FakeQuantize, MovingAverageMinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from mnnconv import passes
from mnnconv.data.screening import representative_samples
from mnnconv.errors import UnsupportedError, UsageError
from mnnconv.ir import Graph, Node, Value, ops
from mnnconv.ir.names import source_of
from mnnconv.quantize import ranges
from mnnconv.quantize.inference import Runner
from mnnconv.quantize.placement import Placement, is_layer, place, readers_of
from mnnconv.quantize.quantizer import skipped_nodes
from mnnconv.quantize.settings import Quantization
from mnnconv.quantize.training import layers
from mnnconv.quantize.training.fake_quantize import LearnedScale
from mnnconv.schema.int8.movement import REARRANGING

log = logging.getLogger(__name__)

#: A node's result, or a node's result as one reader gets it.
Place: TypeAlias = fx.Node | tuple[fx.Node, fx.Node]

# It only marks a place. `prepare_obs_or_fq_callback` then puts the real module there.
_MARK = QuantizationSpec(
    torch.int8, FakeQuantize.with_args(observer=MovingAverageMinMaxObserver), -128, 127, torch.per_tensor_affine
)


def prepare(
    program: torch.export.ExportedProgram,
    graph: Graph,
    fx_names: Mapping[str, str],
    settings: Quantization,
    scratch: Path,
) -> Any:
    """A copy of the program's module, with fake quantization.

    `graph` is the program as it was loaded, and `fx_names` gives the program's node for the name of each tensor.
    """
    if any(isinstance(node.op, ops.Quantize) for node in graph.nodes):
        raise UsageError("the model is quantized already")
    graph = passes.optimize(graph, keep_float16=False, rescale=False)
    data = representative_samples(settings.data, graph, settings.images, settings.samples, scratch)
    runner = Runner(data.samples, settings.threads)
    return prepare_qat_pt2e(copy.deepcopy(program.module()), Int8Quantizer(graph, fx_names, runner, settings))


class Int8Quantizer(Quantizer):  # type: ignore[misc]
    def __init__(self, graph: Graph, fx_names: Mapping[str, str], runner: Runner, settings: Quantization) -> None:
        super().__init__()
        self._graph, self._runner, self._settings = graph, runner, settings
        self._fx_names = fx_names
        self._readers = readers_of(graph)
        self._nodes: dict[str, fx.Node] = {}
        self._roundings: dict[Place, LearnedScale] = {}

    def transform_for_annotation(self, model: fx.GraphModule) -> fx.GraphModule:
        nodes = {node.name: node for node in model.graph.nodes} | layers.fold_batch_norms(model)
        self._nodes = {name: nodes[fx_name] for name, fx_name in self._fx_names.items() if fx_name in nodes}
        return model

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        found = self._layers(model)
        placement = self._placement(found)
        self._round_weights(model, [found[node] for node in placement.weighted])
        self._round_activations(placement, found)
        for where in self._roundings:
            node = where[1] if isinstance(where, tuple) else where
            annotation = node.meta.setdefault(Q_ANNOTATION_KEY, QuantizationAnnotation(allow_implicit_sharing=False))
            if isinstance(where, tuple):
                annotation.input_qspec_map[where[0]] = _MARK
            else:
                annotation.output_qspec = _MARK
        return model

    def validate(self, model: fx.GraphModule) -> None:
        if not self._roundings:
            raise UnsupportedError("there is nothing to quantize: no convolution or dense layer with float weights")

    def prepare_obs_or_fq_callback(self, model: fx.GraphModule, modules: dict[Place, Any]) -> None:
        device = next(model.parameters(), torch.empty(0)).device
        modules.update({where: rounding.to(device) for where, rounding in self._roundings.items()})

    def _maker(self, y: Value) -> fx.Node | None:
        """The program's node that gives the numbers of `y`, in whatever order."""
        while (name := source_of(y.name)[0]) not in self._nodes:
            match self._readers[y]:
                case [Node() as reader] if isinstance(reader.op, REARRANGING):
                    y = reader.output
                case _:
                    return None
        return self._nodes[name]

    def _layers(self, model: fx.GraphModule) -> dict[Node, tuple[fx.Node, layers.Operands]]:
        """The program's node for each layer and table of the IR that has one."""
        found: dict[Node, tuple[fx.Node, layers.Operands]] = {}
        for node in place(self._graph).weighted:
            maker = self._maker(node.output)
            if maker and (layer := layers.layer_behind(model, maker)) and layer not in found.values():
                weights = layers.stored(model, layer[0].args[layer[1].weights])
                if weights is not None and weights.numel() == node.inputs[is_layer(node)].type.size:
                    found[node] = layer
        return found

    def _placement(self, known: Collection[Node]) -> Placement:
        """As for an int8 file, but for the ops that have no counterpart in the program."""
        floats = skipped_nodes(self._graph, self._settings.skip)
        unknown = [node for node in place(self._graph, floats).weighted if node not in known]
        if unknown:
            names = ", ".join(dict.fromkeys(node.name for node in unknown))
            log.warning(
                "these layers stay in float, as they are no plain layers with stored weights in the program: %s", names
            )
        floats.update(unknown)
        while True:
            placement = place(self._graph, floats)
            unnamed = {node for node, y in placement.results.items() if not self._maker(y)}
            if not unnamed:
                return placement
            floats |= unnamed

    def _round_weights(self, model: fx.GraphModule, found: Iterable[tuple[fx.Node, layers.Operands]]) -> None:
        shared: dict[tuple[fx.Node, int], LearnedScale] = {}
        for layer, operands in found:
            weights = layer.args[operands.weights]
            rounding = LearnedScale.for_weights(layers.stored(model, weights), operands.axis)
            self._roundings[weights, layer] = shared.setdefault((weights, operands.axis), rounding)

    def _round_activations(self, placement: Placement, found: Mapping[Node, tuple[fx.Node, layers.Operands]]) -> None:
        """Tensors that share a grid, as the parts of a concatenation do, share their learned scale."""
        chosen = ranges.choose(self._graph, placement.rounded, self._runner, self._settings)
        grids = ranges.grids(self._graph, placement, chosen, None)
        modules = {grid: LearnedScale.on(grid) for grid in grids.values()}
        for node, y in placement.results.items():
            self._roundings[self._maker(y)] = modules[grids[y]]
            if node in found:
                layer, operands = found[node]
                self._roundings[layer.args[operands.input], layer] = modules[grids[placement.source(node.inputs[0])]]
                continue
            for x in node.inputs:  # after a pooling or a move, it is rounded again to show that it is on its grid
                if x in placement.held and (maker := self._maker(x)):
                    self._roundings.setdefault(maker, modules[grids[placement.source(x)]])
