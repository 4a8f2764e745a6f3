"""The tables that hold a network together: ops, tensors, attributes and subgraphs."""

from __future__ import annotations

from collections.abc import Sequence

from mnnconv.schema.tables import enums
from mnnconv.schema.tables.base import I64, Floats, Int8s, Int32s, Int64s, Table, Uint8s


class Net(Table):
    bizCode: str | None = None
    extraTensorDescribe: Sequence[TensorDescribe] = ()
    extraInfo: ExtraInfo | None = None
    oplists: Sequence[Op] = ()
    outputName: Sequence[str] = ()
    preferForwardType: enums.ForwardType = "CPU"
    sourceType: enums.NetSource = "CAFFE"
    tensorName: Sequence[str] = ()
    tensorNumber: int = 0
    usage: enums.Usage = "INFERENCE"
    subgraphs: Sequence[SubGraphProto] = ()
    mnn_uuid: str | None = None


class Op(Table):
    inputIndexes: Sequence[int] = ()
    main: enums.OpParameter = None
    name: str | None = None
    outputIndexes: Sequence[int] = ()
    type: enums.OpType = "AbsVal"
    defaultDimentionFormat: enums.DataFormat = "NHWC"
    externalPath: str | None = None


class SubGraphProto(Table):
    name: str | None = None
    inputs: Sequence[int] = ()
    outputs: Sequence[int] = ()
    tensors: Sequence[str] = ()
    nodes: Sequence[Op] = ()
    extraTensorDescribe: Sequence[TensorDescribe] = ()


class ExtraInfo(Table):
    buffer: Int8s = None
    name: str | None = None
    version: str | None = None


class TensorDescribe(Table):
    blob: Blob | None = None
    index: int = 0
    name: str | None = None
    regions: Sequence[Region] = ()
    quantInfo: TensorQuantInfo | None = None


class TensorQuantInfo(Table):
    scale: float = 0
    zero: float = 0
    min: float = -128
    max: float = 127
    type: enums.DataType = "DT_INVALID"


class Blob(Table):
    dims: Sequence[int] = ()
    dataFormat: enums.DataFormat = "NCHW"
    dataType: enums.DataType = "DT_FLOAT"
    uint8s: Uint8s = None
    int8s: Int8s = None
    int32s: Int32s = None
    int64s: Int64s = None
    float32s: Floats = None
    strings: Sequence[str] = ()
    external: Sequence[I64] = ()


class Input(Table):
    dims: Sequence[int] = ()
    dtype: enums.DataType = "DT_FLOAT"
    dformat: enums.DataFormat = "NC4HW4"


class Region(Table):
    src: View | None = None
    dst: View | None = None
    size: Sequence[int] = ()
    origin: int = 0


class View(Table):
    offset: int = 0
    stride: Sequence[int] = ()


class Attribute(Table):
    s: str | None = None
    i: int = 0
    b: bool = False
    key: str | None = None
    type: enums.DataType = "DT_INVALID"
    f: float = 0
    tensor: Blob | None = None
    list: ListValue | None = None
    func: NamedAttrList | None = None


class ListValue(Table):
    s: Sequence[str] = ()
    i: Sequence[int] = ()
    f: Floats = None
    b: Sequence[bool] = ()
    type: Sequence[enums.DataType] = ()


class NamedAttrList(Table):
    name: str | None = None
    attr: Sequence[Attribute] = ()


class StringVec(Table):
    data: Sequence[str] = ()


class Extra(Table):
    type: str | None = None
    engine: str | None = None
    info: Int8s = None
    attr: Sequence[Attribute] = ()
    vector: bool = False


class Plugin(Table):
    type: str | None = None
    attr: Sequence[Attribute] = ()


class IfParam(Table):
    then_graph: str | None = None
    else_graph: str | None = None
    aliases_inputs: Sequence[StringVec] = ()
    aliases_outputs: Sequence[StringVec] = ()


class WhileParam(Table):
    cond_graph: str | None = None
    body_graph: str | None = None
    aliases_inputs: Sequence[StringVec] = ()
    aliases_outputs: Sequence[str] = ()
    aliases_updates: Sequence[StringVec] = ()


class LoopParam(Table):
    tensorNumber: int = 0
    outputIndexes: Sequence[int] = ()
    inputIndexes: Sequence[int] = ()
    extraTensorInfos: Sequence[TensorDescribe] = ()
    parallel: bool = True
    loopNumber: int = 0
    commands: Sequence[RegionCommand] = ()
    initCommand: Sequence[RegionCommand] = ()


class RegionCommand(Table):
    op: Op | None = None
    steps: Sequence[int] = ()
    size: Sequence[int] = ()
    indexes: Sequence[int] = ()
    view: Sequence[View] = ()
    fuse: int = -1
    iterIndexes: Sequence[int] = ()


class TensorArray(Table):
    dynamic_size: bool = False
    identical_element_shapes: bool = False
    element_shape: Sequence[int] = ()
    T: enums.DataType = "DT_FLOAT"
    axis: int = 0
    keepdims: bool = True
    new_axis: bool = False
