"""The parameters of ops on plain tensors: arithmetic, shapes and indexing."""

from __future__ import annotations

from collections.abc import Sequence

from mnnconv.schema.tables import enums
from mnnconv.schema.tables.base import Floats, Int8s, Table
from mnnconv.schema.tables.graph import Blob


class ArgMax(Table):
    outMaxVal: int = 0
    topK: int = 0
    axis: int = 0
    softmaxThreshold: int = 0


class AsString(Table):
    T: enums.DataType = "DT_INVALID"
    precision: int = 0
    scientific: bool = False
    shortest: bool = False
    width: int = 0
    fillString: str | None = None


class Axis(Table):
    axis: int = 0


class BinaryOp(Table):
    opType: enums.BinaryOpOperation = "ADD"
    T: enums.DataType = "DT_FLOAT"
    activationType: int = 0


class CastParam(Table):
    srcT: enums.DataType = "DT_INVALID"
    dstT: enums.DataType = "DT_INVALID"


class Crop(Table):
    axis: int = 2
    offset: Sequence[int] = ()


class CumSum(Table):
    exclusive: bool = False
    reverse: bool = False


class DepthSpaceParam(Table):
    blockSize: int = 0
    mode: enums.DepthToSpaceMode = "DCR"


class Eltwise(Table):
    type: enums.EltwiseType = "PROD"
    coeff: Floats = None


class ELU(Table):
    alpha: float = 0


class ExpandDims(Table):
    T: enums.DataType = "DT_INVALID"
    Tdim: enums.DataType = "DT_INVALID"
    axis: int = 0


class Fill(Table):
    pass


class Flatten(Table):
    axis: int = 0
    endAxis: int = 0


class Gather(Table):
    Tindices: enums.DataType = "DT_INVALID"
    Tparams: enums.DataType = "DT_INVALID"
    validateIndices: bool = False
    axis: int = 0


class GatherV2(Table):
    Taxis: enums.DataType = "DT_INVALID"
    Tindices: enums.DataType = "DT_INVALID"
    Tparams: enums.DataType = "DT_INVALID"


class MomentsParam(Table):
    dim: Sequence[int] = ()
    keepDims: bool = True
    dType: enums.DataType = "DT_FLOAT"


class OneHotParam(Table):
    dType: enums.DataType = "DT_FLOAT"
    axis: int = -1


class PackParam(Table):
    dataType: enums.DataType = "DT_INVALID"
    axis: int = 0


class PadParam(Table):
    mode: enums.PadValueMode = "CONSTANT"


class Permute(Table):
    dims: Sequence[int] = ()


class RandomUniform(Table):
    seed: int = 0
    seed2: int = 0
    type: enums.DataType = "DT_FLOAT"
    low: float = 0
    high: float = 1


class Range(Table):
    Tidx: enums.DataType = "DT_INVALID"


class Rank(Table):
    pass


class ReduceJoin(Table):
    keepDims: bool = False
    separator: str | None = None


class ReductionParam(Table):
    operation: enums.ReductionType = "SUM"
    dim: Sequence[int] = ()
    coeff: float = 0
    keepDims: bool = False
    dType: enums.DataType = "DT_FLOAT"


class Relu(Table):
    slope: float = 0


class Relu6(Table):
    minValue: float = 0
    maxValue: float = 6


class Reshape(Table):
    dims: Sequence[int] = ()
    dimType: enums.DataFormat = "NCHW"


class ReverseSequenceParam(Table):
    batchDim: int = 0
    seqDim: int = 0


class Selu(Table):
    scale: float = 0
    alpha: float = 0


class ShapeParam(Table):
    hasStart: bool = False
    start: int = 0
    hasEnd: bool = False
    end: int = 0


class Size(Table):
    outputDataType: enums.DataType = "DT_INVALID"


class Slice(Table):
    axis: int = 0
    slicePoints: Sequence[int] = ()
    sourceType: enums.NetSource = "CAFFE"


class SliceTf(Table):
    T: enums.DataType = "DT_INVALID"


class SpaceBatch(Table):
    blockShape: Blob | None = None
    padding: Blob | None = None


class SqueezeParam(Table):
    squeezeDims: Sequence[int] = ()


class StftParam(Table):
    n_fft: int = 0
    hop_length: int = 0
    abs: bool = True


class StridedSliceParam(Table):
    Index: enums.DataType = "DT_INVALID"
    T: enums.DataType = "DT_INVALID"
    beginMask: int = 0
    endMask: int = 0
    ellipsisMask: int = 0
    newAxisMask: int = 0
    shrinkAxisMask: int = 0
    fromType: int = 0


class TensorConvertInfo(Table):
    source: enums.DataFormat = "NCHW"
    dest: enums.DataFormat = "NCHW"


class TopKV2(Table):
    T: enums.DataType = "DT_FLOAT"
    sorted: bool = False
    largest: bool = True


class Transpose(Table):
    Tperm: enums.DataType = "DT_INVALID"


class UnaryOp(Table):
    opType: enums.UnaryOpOperation = "ABS"
    T: enums.DataType = "DT_INVALID"
    tableInt8: Int8s = None
