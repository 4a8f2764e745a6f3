"""A prototxt as Caffe would wire it for the TEST phase, in whichever generation of the format it is written."""

from __future__ import annotations

import enum
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from mnnconv import files
from mnnconv.errors import InvalidModelError, Problem, UnsupportedError, suggestion
from mnnconv.frontends.caffe import prototxt
from mnnconv.frontends.caffe.prototxt import Block, field

#: Layers that read a data set. Their first top is the network's input, and the others are labels.
DATA_LAYERS = ("AnnotatedData", "Data", "HDF5Data", "ImageData", "MemoryData", "WindowData")
#: Layers that score a prediction, besides those named ...Loss.
METRICS = ("Accuracy", "DetectionEvaluate", "HDF5Output")

_NET_FIELDS = {"name", "input", "input_dim", "input_shape", "layer", "layers", "state", "force_backward", "debug_info"}
_WIRING_FIELDS = {"name", "type", "bottom", "top", "include", "exclude", "param"}
_TRAINING_FIELDS = {"blobs_lr", "weight_decay", "blob_share_mode", "loss_weight", "propagate_down"}
# The other V1 types are today's names in capitals, with underscores between the words.
_V1_TYPES = {
    name.upper(): name
    for name in ("AbsVal", "ArgMax", "BNLL", "HDF5Data", "HDF5Output", "LRN", "MVN", "ReLU", "PReLU", "TanH")
} | {"SOFTMAXLOSS": "SoftmaxWithLoss"}


class Phase(enum.Enum):
    TRAIN = 0
    TEST = 1


@dataclass(frozen=True)
class State:
    phase: Phase = Phase.TEST
    level: int = 0
    stage: Sequence[str] = ()


@dataclass(frozen=True)
class Rule:
    phase: Phase = Phase.TEST
    min_level: int | None = None
    max_level: int | None = None
    stage: Sequence[str] = ()
    not_stage: Sequence[str] = ()

    def holds(self, state: State) -> bool:
        return (
            self.phase is Phase.TEST
            and (self.min_level is None or state.level >= self.min_level)
            and (self.max_level is None or state.level <= self.max_level)
            and set(self.stage) <= set(state.stage)
            and set(self.not_stage).isdisjoint(state.stage)
        )


@dataclass(eq=False)
class Blob:
    """What one layer writes. A layer that works in place makes a new one of the same name."""

    name: str


@dataclass(eq=False)
class CaffeLayer:
    name: str
    type: str
    bottoms: list[Blob]
    tops: list[Blob]
    #: The fields that may bear on the result.
    fields: Block
    #: For each of its weights, the name under which layers share it, or "".
    shared: Sequence[str] = ()

    @property
    def scores(self) -> bool:
        return self.type.endswith("Loss") or self.type in METRICS


class Net:
    """`names` finds a blob by the name that a user would give it.

    A blob's name means its contents after a whole forward pass, so after any layers that work on it in place; but an
    input's name always means what is fed. A layer's name, unless a blob has it, means that layer's first top.
    """

    def __init__(self, path: files.PathLike) -> None:
        root = prototxt.read(path)
        try:
            self.layers = _wire(_declarations(root))
        except InvalidModelError as error:
            raise InvalidModelError(f"{os.fspath(path)}: {error}") from None
        self.problems = [Problem(f"the net's field {name!r} is not supported") for name in root.keys() - _NET_FIELDS]
        self.sources = [layer for layer in self.layers if layer.type in ("Input", *DATA_LAYERS)]
        self.sources = self.sources or [layer for layer in self.layers[:1] if layer.type == "DummyData"]
        self.inputs = [top for layer in self.sources for top in layer.tops]
        self.names = {top.name: top for layer in self.layers for top in layer.tops} | {x.name: x for x in self.inputs}
        for layer in self.layers:
            if layer.tops and layer.name:
                self.names.setdefault(layer.name, layer.tops[0])
        #: The first of each blob's names. A blob that is overwritten may have none.
        self.labels = {blob: name for name, blob in reversed(self.names.items())}

    def outputs(self) -> dict[str, Blob]:
        """What no layer reads, in Caffe's alphabetical order. A loss or a metric is replaced by its input."""
        working = [layer for layer in self.layers if not layer.scores]
        read = {blob for layer in working for blob in layer.bottoms}
        truths = {top for layer in self.sources if layer.type in DATA_LAYERS for top in layer.tops[1:]}
        for layer in working:
            if layer.bottoms and truths.issuperset(layer.bottoms):
                truths.update(layer.tops)
        ends = [top for layer in working if layer not in self.sources for top in layer.tops]
        named = {self.labels.get(top, f"{top.name}_output"): top for top in ends if top not in read | truths}
        return dict(sorted(named.items()))

    def needed(self, blobs: Iterable[Blob], given: Collection[Blob]) -> list[CaffeLayer]:
        """The layers that compute `blobs` from those that are `given`, in order."""
        wanted, layers = set(blobs).difference(given), []
        for layer in reversed(self.layers):
            if not wanted.isdisjoint(layer.tops):
                layers.append(layer)
                wanted.update(blob for blob in layer.bottoms if blob not in given)
        return layers[::-1]


def _declarations(root: Block) -> list[Block]:
    """The layers of the TEST phase in today's form, led by an Input layer for the net's own `input` fields."""
    old, new = field(root, "layers", Sequence[dict], []), field(root, "layer", Sequence[dict], [])
    if old and new:
        raise InvalidModelError("it mixes 'layer' with the older 'layers'")
    if not old and not new:
        hint = f"; it is a solver, whose net is {root['net'][0]}" if "net" in root else ""
        raise InvalidModelError(f"it has no layers{hint}")
    state = field(root, "state", State, State())
    return [block for block in (*_inputs(root), *map(_upgraded, old), *new) if _included(block, state)]


def _inputs(root: Block) -> list[Block]:
    names, dims = root.get("input", []), root.get("input_dim", [])
    if dims and len(dims) != 4 * len(names):
        raise InvalidModelError(f"each input needs 4 input_dim, but there are {len(dims)} for {len(names)}")
    shapes = root.get("input_shape") or [{"dim": dims[i : i + 4]} for i in range(0, len(dims), 4)]
    parameters = {"shape": shapes} if shapes else {}
    return [{"name": names[:1], "type": ["Input"], "top": names, "input_param": [parameters]}] if names else []


def _upgraded(block: Block) -> Block:
    if "layer" in block:
        raise UnsupportedError("the V0 form of prototxt is not supported: Caffe's upgrade_net_proto_text rewrites it")
    words = field(block, "type", str, "").split("_")
    kind = _V1_TYPES.get("".join(words), "".join(map(str.capitalize, words)))
    return {**block, "type": [kind], "param": [{"name": [name]} for name in block.get("param", [])]}


def _included(block: Block, state: State) -> bool:
    if include := field(block, "include", Sequence[Rule]):
        return any(rule.holds(state) for rule in include)
    return not any(rule.holds(state) for rule in field(block, "exclude", Sequence[Rule], []))


def _wire(blocks: Iterable[Block]) -> list[CaffeLayer]:
    latest: dict[str, Blob] = {}
    layers = []
    for block in blocks:
        name, bottoms = field(block, "name", str, ""), field(block, "bottom", Sequence[str], [])
        if not (kind := field(block, "type", str)):
            raise InvalidModelError(f"layer {name!r} has no type")
        for bottom in bottoms:
            if bottom not in latest:
                hint = suggestion(bottom, latest)
                raise InvalidModelError(f"layer {name!r} reads {bottom!r}, which no earlier layer writes{hint}")
        tops = [Blob(top) for top in field(block, "top", Sequence[str], [])]
        fields = {key: block[key] for key in block if key not in _WIRING_FIELDS and key not in _TRAINING_FIELDS}
        shared = [field(spec, "name", str, "") for spec in field(block, "param", Sequence[dict], [])]
        layers.append(CaffeLayer(name, kind, [latest[bottom] for bottom in bottoms], tops, fields, shared))
        latest.update((top.name, top) for top in tops)
    return layers
