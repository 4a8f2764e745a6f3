"""The parameters of layers: convolution, pooling, normalisation and recurrence, with their weights."""

from __future__ import annotations

from collections.abc import Sequence

from mnnconv.schema.tables import enums
from mnnconv.schema.tables.base import I8, I64, U32, Floats, Int8s, Int32s, Table, Uint16s, Uint32s
from mnnconv.schema.tables.graph import Attribute, Blob, TensorQuantInfo


class AttentionParam(Table):
    kv_cache: bool = True
    kv_shared_layer: str | None = None
    layer_index: int = -1
    kv_shared_layer_index: int = -1
    mhq_quant: Sequence[TensorQuantInfo] = ()
    output_c4: bool = False
    attnScale: float = 0


class BatchNorm(Table):
    channels: int = 0
    slopeData: Floats = None
    meanData: Floats = None
    varData: Floats = None
    biasData: Floats = None
    Adata: Floats = None
    Bdata: Floats = None
    epsilon: float = 0.001


class Convolution2D(Table):
    common: Convolution2DCommon | None = None
    weight: Floats = None
    bias: Floats = None
    quanParameter: IDSTQuan | None = None
    symmetricQuan: QuantizedFloatParam | None = None
    sparseParameter: SparseCommon | None = None
    external: Sequence[I64] = ()


class Convolution2DCommon(Table):
    padX: int = 0
    padY: int = 0
    kernelX: int = 1
    kernelY: int = 1
    strideX: int = 1
    strideY: int = 1
    dilateX: int = 1
    dilateY: int = 1
    padMode: enums.PadMode = "CAFFE"
    group: int = 1
    outputCount: int = 0
    inputCount: int = 0
    relu: bool = False
    relu6: bool = False
    pads: Sequence[int] = ()
    outPads: Sequence[int] = ()
    hasOutputShape: bool = False


class Convolution3D(Table):
    common: Convolution3DCommon | None = None
    weight: Floats = None
    bias: Floats = None
    external: Sequence[I64] = ()


class Convolution3DCommon(Table):
    dilates: Sequence[int] = ()
    strides: Sequence[int] = ()
    kernels: Sequence[int] = ()
    pads: Sequence[int] = ()
    padMode: enums.PadMode = "CAFFE"
    inputCount: int = 0
    outputCount: int = 0
    relu: bool = False
    relu6: bool = False
    group: int = 1
    outPads: Sequence[int] = ()
    hasOutputShape: bool = False


class IDSTQuan(Table):
    buffer: Int8s = None
    alpha: Floats = None
    type: int = 0
    useInt32: bool = False
    quantScale: float = 0
    scaleIn: float = 0
    scaleOut: float = 0
    aMaxOrBits: int = 0
    aMin: int = 0
    readType: int = 0
    has_scaleInt: bool = False
    shapeInt32: bool = False
    weightSize: U32 = 0
    index: Uint32s = None
    alphaFp16: Uint16s = None
    scaleStorage: enums.ScaleStorageType = "FP32"


class SparseCommon(Table):
    method: enums.SparseAlgo = "RANDOM"
    args: Sequence[Attribute] = ()


class QuantizedFloatParam(Table):
    weight: Int8s = None
    bias: Int32s = None
    scale: Floats = None
    tensorScale: Floats = None
    method: enums.QuantizeAlgo = "DEFAULT"
    nbits: int = 8
    zeroPoint: I8 = 0
    outputZeroPoint: I8 = 0
    clampMin: I8 = -128
    clampMax: I8 = 127
    winogradAttr: Int32s = None
    outputDataType: enums.DataType = "DT_INT8"
    floatzeros: Floats = None


class QuantizedParam(Table):
    zeroPoint: int = 0
    scale: float = 0


class Dequantize(Table):
    inputQuantizedParam: QuantizedParam | None = None
    mode: enums.QuantizeMode = "MIN_COMBINED"
    modelFormat: enums.ModeFormat = "TENSORFLOW"
    type: enums.DataType = "DT_INVALID"


class EltwiseInt8(Table):
    type: enums.EltwiseType = "PROD"
    inputQuan0: QuantizedFloatParam | None = None
    inputQuan1: QuantizedFloatParam | None = None
    outputQuan: QuantizedFloatParam | None = None


class InnerProduct(Table):
    outputCount: int = 0
    biasTerm: int = 0
    weightSize: int = 0
    weight: Floats = None
    bias: Floats = None
    axis: int = 0
    transpose: bool = False
    quanParameter: IDSTQuan | None = None


class GroupNorm(Table):
    axis: int = 0
    epsilon: float = 0
    gamma: Floats = None
    beta: Floats = None
    group: int = 1
    bSwish: int = 0
    external: Sequence[I64] = ()


class LayerNorm(Table):
    axis: Sequence[int] = ()
    epsilon: float = 0
    gamma: Floats = None
    beta: Floats = None
    group: int = 1
    external: Sequence[I64] = ()
    useRMSNorm: bool = False


class LRN(Table):
    regionType: int = 0
    localSize: int = 0
    alpha: float = 0
    beta: float = 0
    bias: float = 1


class LSTM(Table):
    outputCount: int = 0
    weightSize: int = 0
    clippingThreshold: float = 0
    weightI: Blob | None = None
    weightH: Blob | None = None
    bias: Blob | None = None
    weightIQ: Blob | None = None
    weightIA: Blob | None = None
    quantScale: float = 0


class LSTMBlockCell(Table):
    cell_clip: float = 3
    forget_bias: float = 1
    use_peephole: bool = False


class RNNParam(Table):
    numUnits: int = 0
    isBidirectionalRNN: bool = False
    linearBeforeReset: bool = False
    keepAllOutputs: bool = False
    fwGateWeight: Blob | None = None
    fwGateBias: Blob | None = None
    fwCandidateWeight: Blob | None = None
    fwCandidateBias: Blob | None = None
    fwRecurrentBias: Blob | None = None
    bwGateWeight: Blob | None = None
    bwGateBias: Blob | None = None
    bwCandidateWeight: Blob | None = None
    bwCandidateBias: Blob | None = None
    bwRecurrentBias: Blob | None = None


class MatMul(Table):
    T: enums.DataType = "DT_INVALID"
    transposeA: bool = False
    transposeB: bool = False
    weight: Floats = None
    bias: Floats = None


class BatchMatMulParam(Table):
    adjX: bool = False
    adjY: bool = False


class Normalize(Table):
    acrossSpatial: int = 0
    channelShared: int = 0
    eps: float = 0
    scale: Floats = None


class Pool(Table):
    padX: int = 0
    padY: int = 0
    isGlobal: bool = False
    kernelX: int = 0
    kernelY: int = 0
    strideX: int = 0
    strideY: int = 0
    type: enums.PoolType = "MAXPOOL"
    padType: enums.PoolPadType = "CAFFE"
    dataType: enums.DataType = "DT_FLOAT"
    ceilModel: bool = True
    pads: Sequence[int] = ()
    countType: enums.AvgPoolCountType = "DEFAULT"


class Pool3D(Table):
    strides: Sequence[int] = ()
    kernels: Sequence[int] = ()
    pads: Sequence[int] = ()
    type: enums.PoolType = "MAXPOOL"
    padType: enums.PoolPadType = "CAFFE"
    isGlobal: bool = False


class PRelu(Table):
    slopeCount: int = 0
    slope: Floats = None


class RoPEParam(Table):
    rope_cut_head_dim: int = 0
    num_head: int = 0
    kv_num_head: int = 0
    head_dim: int = 0
    q_norm: LayerNorm | None = None
    k_norm: LayerNorm | None = None


class Scale(Table):
    channels: int = 0
    scaleData: Floats = None
    biasData: Floats = None
    external: Sequence[I64] = ()
