"""The op lists of stock MNN 3.6.1's backends, and the simpler ops that it makes of others before a backend sees them.

A kernel is named by its op's type, and for a family of ops by its member too, as in "UnaryOp ERF". The loops that
stock makes of gathers and batched products have the type While.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mnnconv.ir import F32, Type
from mnnconv.schema import tables as t

COPY, LOOP = "Raster", "While"
_FAMILIES = ("BinaryOp", "UnaryOp", "Reduction")


@dataclass(frozen=True)
class Use:
    """An op of a file, with the types of its inputs."""

    op: t.Op
    inputs: Sequence[Type]

    @property
    def first(self) -> Type:
        return self.inputs[0] if self.inputs else Type(F32, ())


#: It says what about an op a backend cannot take, or nothing.
Limit = Callable[[Use], str | None]


@dataclass(frozen=True)
class Backend:
    title: str
    kernels: frozenset[str]
    limits: Sequence[Limit]
    loops: bool = True
    #: Whether it takes any member of a family, and fails later on one that it lacks.
    trusting: bool = False

    def kernels_for(self, use: Use) -> Sequence[str]:
        match use.op.main:
            case t.BinaryOp(opType=member) | t.UnaryOp(opType=member) | t.ReductionParam(operation=member):
                if use.op.type in _FAMILIES:  # a scatter has a BinaryOp's table too
                    return [f"{use.op.type} {member}"]
        if self.loops and use.op.type in ("MatMul", "BatchMatMul"):
            return [LOOP if any(len(x.shape) > 2 for x in use.inputs[:2]) else "MatMul"]
        if self.loops and use.op.type in _LOOPS:
            return [LOOP]
        return [COPY] if use.op.type in _COPIES else _DECOMPOSED.get(use.op.type, [use.op.type])

    def fails_on(self, kernel: str) -> bool:
        return self.trusting and kernel.startswith(_FAMILIES)


def _words(text: str, prefix: str = "") -> frozenset[str]:
    return frozenset(prefix + word for word in text.split())


def _kernels(ops: str, *, unary: str, binary: str, reductions: str = "") -> frozenset[str]:
    common = "Convolution ConvolutionDepthwise Deconvolution Eltwise Interp Pooling PReLU Raster ReLU ReLU6 Scale"
    return (
        _words(f"{common} Softmax {ops}")
        | _words(f"ABS EXP FLOOR HARDSWISH LOG NEG RSQRT SIGMOID SIN SQRT TANH {unary}", "UnaryOp ")
        | _words(f"ADD MAXIMUM MINIMUM MUL POW REALDIV SUB {binary}", "BinaryOp ")
        | _words(f"MAXIMUM MEAN MINIMUM PROD SUM {reductions}", "Reduction ")
    )


_COPIES = _words("""
    BatchToSpaceND BroadcastTo Concat ConvertTensor Crop DepthToSpace ExpandDims Fill Flatten Identity Pack Padding
    Permute Reshape Reverse ReverseSequence Slice SliceTf SpaceToBatchND SpaceToDepth Squeeze StridedSlice TensorArray
    TensorArrayConcat TensorArrayErase TensorArrayGather TensorArrayInsert TensorArrayRead TensorArrayScatter
    TensorArraySize TensorArraySplit TensorArrayWrite Tile Transpose Unpack Unsqueeze
""")
_LOOPS = _words("Gather GatherElements GatherND GatherV2 LSTM RNN ScatterElements ScatterNd")
_EXPONENTIAL = ("BinaryOp GREATER", "BinaryOp MUL", "Select", "UnaryOp EXPM1")
_DECOMPOSED: Mapping[str, Sequence[str]] = {
    "CastLike": ("Cast",),
    "Convolution3D": ("MatMul", "BinaryOp ADD"),
    "ConvTranspose3D": ("MatMul", "Reduction SUM", "BinaryOp ADD"),
    "CosineSimilarity": ("BinaryOp REALDIV", "Reduction SUM", "UnaryOp SQRT"),
    "CumSum": (LOOP,),
    "ELU": _EXPONENTIAL,
    "LRN": ("UnaryOp SQUARE", "Reduction SUM", "BinaryOp POW"),
    "Normalize": ("UnaryOp SQUARE", "Reduction SUM", "UnaryOp RSQRT"),
    "Pooling3D": ("Pooling",),
    "Resize": ("Interp",),
    "Selu": _EXPONENTIAL,
    "Sigmoid": ("UnaryOp SIGMOID",),
    "SpatialProduct": ("BinaryOp MUL",),
    "TanH": ("UnaryOp TANH",),
    "Threshold": ("BinaryOp GREATER", "Select"),
}


def _groups(use: Use) -> str | None:
    common = use.op.main.common if isinstance(use.op.main, t.Convolution2D) else None
    return "groups" if common and use.op.type == "Convolution" and common.group > 1 else None


def _fed_weights(*types: str) -> Limit:
    def limit(use: Use) -> str | None:
        common = use.op.main.common if isinstance(use.op.main, t.Convolution2D) else None
        fed = common and use.op.type in types and len(use.inputs) > 1 + common.hasOutputShape
        return "weights as an input" if fed else None

    return limit


def _resizing(kind: int, title: str) -> Limit:
    return lambda use: title if isinstance(use.op.main, t.Interp) and use.op.main.resizeType == kind else None


def _bytes(use: Use) -> str | None:
    return "8-bit tensors" if use.first.dtype.name in ("int8", "uint8") else None


def _integers(use: Use) -> str | None:
    return "integers" if use.op.type in (*_FAMILIES, "Eltwise") and use.first.dtype != F32 else None


def _softmax_axis(use: Use) -> str | None:
    if use.op.type != "Softmax" or not isinstance(use.op.main, t.Axis):
        return None
    axis = use.op.main.axis % (len(use.first.shape) or 1)
    return None if 1 <= axis <= 3 else f"axis {axis}"


def _rank(op: str, most: int) -> Limit:
    return lambda use: f"more than {most} axes" if use.op.type == op and len(use.first.shape) > most else None


def _grouped_norm(use: Use) -> str | None:
    return "groups" if isinstance(use.op.main, t.LayerNorm) and use.op.main.group > 1 else None


_GPU_UNARY = "ACOSH ASINH ATAN ATANH CEIL COS COSH EXPM1 GELU LOG1P RECIPROCAL ROUND SIGN SILU SINH SQUARE TAN"
_COMPARISONS = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOTEQUAL"
_GPU_BINARY = f"{_COMPARISONS} ATAN2 FLOORDIV FLOORMOD MOD SquaredDifference"
_GPU = "GridSample MatMul Range TopKV2"
_OPENCL_LIMITS = (_bytes, _groups, _softmax_axis, _resizing(3, "cubic resizing"))
_DECONVOLUTIONS = ("Deconvolution", "DeconvolutionDepthwise")

_OPENCL_IMAGES = Backend(
    "OpenCL with images (the default on Adreno)",
    _kernels(
        f"{_GPU} Cast DeconvolutionDepthwise Interp3D LayerNorm ROIPooling Select While",
        unary=f"{_GPU_UNARY} BNLL ERF ERFC ERFINV",
        binary=_GPU_BINARY,
    ),
    (*_OPENCL_LIMITS, _fed_weights("Convolution", "Deconvolution"), _grouped_norm, _rank("TopKV2", 2)),
)
_OPENCL_BUFFERS = Backend(
    "OpenCL with buffers (the default on Mali)",
    _kernels(
        f"{_GPU} ArgMax ArgMin Cast Interp3D LayerNorm Select While",
        unary=f"{_GPU_UNARY} BNLL ERF ERFC ERFINV GELU_STANDARD",
        binary=f"{_GPU_BINARY} MUL_SILU",
    ),
    (*_OPENCL_LIMITS, _fed_weights("ConvolutionDepthwise", "Deconvolution")),
)
_VULKAN = Backend(  # its only loop is a broadcast, which is judged as the BinaryOp that it comes from
    "Vulkan with images (the default build)",
    _kernels(
        f"{_GPU} ArgMax ArgMin DeconvolutionDepthwise ROIPooling",
        unary=f"{_GPU_UNARY} ACOS ASIN GELU_STANDARD",
        binary="DIV SquaredDifference",
    ),
    (_integers, _groups, _fed_weights("Convolution", *_DECONVOLUTIONS), _rank("Softmax", 4)),
)
_METAL = Backend(
    "Metal",
    _kernels(
        f"{_GPU} ArgMax ArgMin Cast DeconvolutionDepthwise LayerNorm ROIAlign ROIPooling Select While",
        unary=f"{_GPU_UNARY} ACOS ASIN GELU_STANDARD",
        binary=f"{_GPU_BINARY} BITWISE_AND BITWISE_OR BITWISE_XOR DIV LOGICALOR MUL_SILU",
        reductions="ALL ANY ASUM SUMSQ",
    ),
    (_groups, _fed_weights("Convolution", *_DECONVOLUTIONS), _resizing(4, "rounding to the nearest pixel")),
)
_NNAPI = Backend(
    "NNAPI",
    _kernels(
        "ArgMax ArgMin Cast FloatToInt8 GatherV2 Int8ToFloat",
        unary="",
        binary=f"{_COMPARISONS} DIV LOGICALOR",
        reductions="ALL ANY",
    ),
    (),
    loops=False,
    trusting=True,
)

TARGETS: Mapping[str, Sequence[Backend]] = {
    "opencl": (_OPENCL_IMAGES, _OPENCL_BUFFERS),
    "vulkan": (_VULKAN,),
    "metal": (_METAL,),
    "nnapi": (_NNAPI,),
}
