"""The oldest release of MNN that computes a file rightly, whoever wrote it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mnnconv.errors import Problem, UnsupportedError
from mnnconv.ir import F32
from mnnconv.schema import int8, packing, releases
from mnnconv.schema import tables as t
from mnnconv.schema.ops import RULES
from mnnconv.schema.releases import OLDEST, Release

_NEW_OPS = {
    "Stft": Release(3, 0, 2),
    "MoE": Release(3, 2, 0),
    "LinearAttention": Release(3, 4, 1),
    "RoPE": Release(3, 6, 1),
}

_Need = tuple[Release, str]


@dataclass(frozen=True)
class Requirement:
    """`ops` names the ops that use a `feature` which releases before `release` lack or get wrong."""

    release: Release
    feature: str
    ops: tuple[str, ...]

    def __str__(self) -> str:
        more = f" and {len(self.ops) - 1} more" if len(self.ops) > 1 else ""
        return f"{self.feature} ({self.release}; op {self.ops[0]!r}{more})"


def requirements(net: t.Net) -> tuple[Requirement, ...]:
    """What a file needs beyond MNN 3.0.0, the latest release first."""
    found: dict[_Need, list[str]] = {}
    main = t.SubGraphProto(nodes=net.oplists, extraTensorDescribe=net.extraTensorDescribe)
    for graph in (main, *net.subgraphs):
        annotated = int8.Annotations(graph).grids.keys()
        makers = {index: op for op in graph.nodes for index in op.outputIndexes}
        for op in graph.nodes:
            needs = [*_new_features(op), *_gru_needs(op, makers)]
            if op.type == "ConvInt8" or (
                op.type == "Convolution" and {*op.inputIndexes, *op.outputIndexes} <= annotated
            ):
                needs += _int8_needs(op)
            for need in needs:
                found.setdefault(need, []).append(op.name or op.type)
    return tuple(Requirement(*need, tuple(found[need])) for need in sorted(found, reverse=True))


def oldest_release(needed: Sequence[Requirement]) -> Release:
    return max((each.release for each in needed), default=OLDEST)


def check_target(net: t.Net, target: Release) -> None:
    """Refuse a file that the release `target` cannot run, naming each op."""
    problems = [
        Problem(f"{each.feature} in MNN {target}; that takes {each.release} or later", op)
        for each in requirements(net)
        if each.release > target
        for op in each.ops
    ]
    if problems:
        raise UnsupportedError(problems)


def refuse_new_ops(net: t.Net, target: Release) -> None:
    """Refuse the ops that `target` lacks and that cannot be read, so that the file cannot be written anew for it."""
    check_target(t.Net(oplists=[op for op in _all_ops(net) if op.type not in RULES.raisings]), target)


def widen_scales(net: t.Net) -> None:
    """Store float16 weight scales as the float32 ones of the same value, which every release reads."""
    for op in _all_ops(net):
        packed = op.main.quanParameter if isinstance(op.main, t.Convolution2D) else None
        if packed and packed.scaleStorage == "FP16" and packed.alphaFp16 is not None:
            packed.alpha = packed.alphaFp16.view("<f2").astype(F32)
            packed.alphaFp16, packed.scaleStorage = None, "FP32"


def _all_ops(net: t.Net) -> list[t.Op]:
    return [*net.oplists, *(op for graph in net.subgraphs for op in graph.nodes)]


def _new_features(op: t.Op) -> Iterator[_Need]:
    """Ops and fields that were added after 3.0.0."""
    if op.type in _NEW_OPS:
        yield _NEW_OPS[op.type], f"the op {op.type}"
    if op.type in ("Gather", "GatherV2") and len(op.inputIndexes) == 1:
        yield Release(3, 6, 1), "a gather from the weights of a convolution"
    match op.main:
        case t.UnaryOp(opType="SILU", tableInt8=None):  # a table is looked up whatever its function
            yield releases.SILU, "SiLU as one op"
        case t.BinaryOp(opType="MUL_SILU"):
            yield Release(3, 6, 1), "a product with a SiLU as one op"
        case t.ShapeParam(hasStart=True) | t.ShapeParam(hasEnd=True):
            yield Release(3, 5, 0), "a part of a shape"
        case t.Convolution2D(quanParameter=t.IDSTQuan(scaleStorage="FP16")):
            yield releases.FLOAT16_SCALES, "weight scales in float16"
        case t.Convolution3D(common=t.Convolution3DCommon(pads=pads)) if pads[3:] and pads[3:] != pads[:3]:
            yield Release(3, 0, 4), "a 3-D convolution with uneven padding"
        case t.AttentionParam() as table if table.mhq_quant or table.output_c4 or table.attnScale:
            yield Release(3, 6, 1), "attention that is quantized, packed or has a scale of its own"
        case t.AttentionParam() as table if table.kv_shared_layer or table.kv_shared_layer_index >= 0:
            yield Release(3, 6, 0), "attention that shares another layer's cache"


def _gru_needs(op: t.Op, makers: dict[int, t.Op]) -> Iterator[_Need]:
    """Older releases read a recurrent bias of 9 parts, which the lowering makes of the 3 by tiling them."""
    if not isinstance(table := op.main, t.RNNParam) or table.linearBeforeReset or len(op.inputIndexes) < 6:
        return
    bias = makers.get(op.inputIndexes[5], op)
    stored = math.prod(bias.main.dims) if isinstance(bias.main, t.Blob) else 0
    if bias.type != "Tile" and stored < 9 * table.numUnits:
        yield releases.GRU_BIAS, "a GRU without linear_before_reset"


def _int8_needs(op: t.Op) -> Iterator[_Need]:
    table = op.main
    if not isinstance(table, t.Convolution2D) or (packed := table.quanParameter) is None:
        return
    if packed.type == packing.HALF:
        return
    if table.symmetricQuan is None:
        yield releases.OPTIONAL_SYMMETRIC_QUAN, "an int8 convolution without symmetricQuan"
    if packed.readType:
        yield releases.WEIGHT_ZERO_POINTS, "an int8 convolution whose weights have a zero point"
