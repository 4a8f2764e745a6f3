"""The ops and the faults of stock MNN 3.6.1's backends, and the simpler ops that it makes of others for them.

A kernel is named by its op's type, and for a family of ops by its member too, as in "UnaryOp ERF". The loops that
stock makes of gathers and batched products have the type While.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from mnnconv.inspection import faults, window_faults
from mnnconv.inspection.faults import Fault
from mnnconv.inspection.file_ops import FAMILIES, FileOp
from mnnconv.ir import F32
from mnnconv.ir.types import product
from mnnconv.schema import tables as t
from mnnconv.schema.gpu.recurrence import TOO_TALL

COPY, LOOP = "Raster", "While"

#: It gives the property of an op for which a backend leaves it to the CPU, or None.
Limit = Callable[[FileOp], str | None]


@dataclass(frozen=True)
class Backend:
    title: str
    kernels: frozenset[str]
    limits: Sequence[Limit]
    #: What it gets wrong of the ops that it runs.
    faults: Sequence[Fault]
    #: What goes wrong even where its lists send the op to the CPU.
    early_faults: Sequence[Fault] = ()
    #: Whether we have run files on it, and not only read its source.
    tested: bool = False
    #: The simpler ops that stock makes of others first: copies and loops, only copies, or none.
    decomposition: Literal["loops", "copies", "none"] = "loops"
    #: Whether it accepts any member of a family, and then fails to build one that it lacks.
    accepts_families: bool = False

    def kernels_for(self, op: FileOp) -> Sequence[str]:
        kind = op.op.type
        if kind in FAMILIES or self.decomposition == "none":
            return [op.kernel]
        if self.decomposition == "loops" and kind in ("MatMul", "BatchMatMul"):
            return [LOOP if any(len(x.shape) > 2 for x in op.inputs[:2]) else "MatMul"]
        if self.decomposition == "loops" and kind in _LOOPS:
            return [LOOP]
        return [COPY] if kind in COPIES else _DECOMPOSED.get(kind, [kind])

    def fails_on(self, kernel: str) -> bool:
        """Whether a kernel that it lacks stops the model. The CPU has none for an op that is always decomposed."""
        if self.decomposition == "none":
            return kernel in COPIES or kernel in _LOOPS or kernel in _DECOMPOSED
        return self.accepts_families and kernel.startswith(FAMILIES)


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


COPIES = _words("""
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


def _groups(op: FileOp) -> str | None:
    common = op.op.main.common if isinstance(op.op.main, t.Convolution2D) else None
    return "groups" if common and op.op.type == "Convolution" and common.group > 1 else None


def _fed_weights(*types: str) -> Limit:
    def limit(op: FileOp) -> str | None:
        common = op.op.main.common if isinstance(op.op.main, t.Convolution2D) else None
        fed = common and op.op.type in types and len(op.inputs) > 1 + common.hasOutputShape
        return "weights as an input" if fed else None

    return limit


def _resizing(kind: int, title: str) -> Limit:
    return lambda op: title if isinstance(op.op.main, t.Interp) and op.op.main.resizeType == kind else None


def _bytes(op: FileOp) -> str | None:
    return "8-bit tensors" if op.first.dtype.name in ("int8", "uint8") else None


def _integers(op: FileOp) -> str | None:
    return "integers" if op.op.type in (*FAMILIES, "Eltwise") and op.first.dtype != F32 else None


def _softmax_axis(op: FileOp) -> str | None:
    if op.op.type != "Softmax" or not isinstance(op.op.main, t.Axis):
        return None
    axis = op.op.main.axis % (op.rank or 1)
    return None if 1 <= axis <= 3 else f"axis {axis}"


def _rank(kind: str, most: int) -> Limit:
    return lambda op: f"more than {most} axes" if op.op.type == kind and op.rank > most else None


def _grouped_norm(op: FileOp) -> str | None:
    return "groups" if isinstance(op.op.main, t.LayerNorm) and op.op.main.group > 1 else None


def _tall_weights(op: FileOp) -> str | None:
    shape = op.inputs[2].shape if op.kernel in ("LSTM", "RNN") and len(op.inputs) > 3 else ()
    return "weights that no image can hold" if (product(shape[::2]) or 0) >= TOO_TALL else None


def _packed_input(op: FileOp) -> str | None:
    producer = op.producers[0] if op.producers else None
    is_packed = producer and isinstance(producer.main, t.TensorConvertInfo) and producer.main.dest == "NC4HW4"
    return "a packed input" if is_packed and op.kernel == "TopKV2" else None


def _many_values(op: FileOp) -> str | None:
    return "k above 16" if op.kernel == "TopKV2" and (op.integer(1) or 0) > 16 else None


def _sequential_loop(op: FileOp) -> str | None:
    """Vulkan's buffer build runs gathers and batched products, and no other loop."""
    sequential = op.kernel in ("CumSum", "LSTM", "RNN", "ScatterElements", "ScatterNd")
    return "a loop whose steps depend on each other" if sequential else None


def _several_axes(op: FileOp) -> str | None:
    return "several axes" if isinstance(op.op.main, t.LayerNorm) and len(op.op.main.axis) > 1 else None


_GPU_UNARY = "ACOSH ASINH ATAN ATANH CEIL COS COSH EXPM1 GELU LOG1P RECIPROCAL ROUND SIGN SILU SINH SQUARE TAN"
_COMPARISONS = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOTEQUAL"
_GPU_BINARY = f"{_COMPARISONS} ATAN2 FLOORDIV FLOORMOD MOD SquaredDifference"
_GPU = "GridSample MatMul Range TopKV2"
_DECONVOLUTIONS = ("Deconvolution", "DeconvolutionDepthwise")

_OPENCL_LIMITS = (_bytes, _groups, _softmax_axis, _packed_input, _resizing(3, "cubic resizing"))
_OPENCL_FAULTS = (
    faults.approximate_top_k,
    faults.backward_rnn,
    faults.batched_recurrence,
    faults.float_mod,
    faults.integer_extreme,
    faults.integer_floormod,
    faults.reversed_cumsum,
    faults.rounded_bounds,
    faults.small_logarithm,
    faults.small_rsqrt,
    faults.stale_loop,
    window_faults.ignored_dilation,
)
_OPENCL_IMAGES = Backend(
    "OpenCL with images (the default on Adreno)",
    _kernels(
        f"{_GPU} Cast DeconvolutionDepthwise Interp3D LayerNorm ROIPooling Select While",
        unary=f"{_GPU_UNARY} BNLL ERF ERFC ERFINV",
        binary=_GPU_BINARY,
    ),
    limits=(
        *_OPENCL_LIMITS,
        _fed_weights("Convolution", "Deconvolution"),
        _grouped_norm,
        _rank("TopKV2", 2),
        _tall_weights,
    ),
    faults=(
        *_OPENCL_FAULTS,
        faults.image_layer_norm,
        faults.image_reduction,
        faults.image_softmax,
        faults.last_cell_state,
    ),
    early_faults=(faults.constant_axis,),
    tested=True,
)
_OPENCL_BUFFERS = Backend(
    "OpenCL with buffers (the default on Mali)",
    _kernels(
        f"{_GPU} ArgMax ArgMin Cast Interp3D LayerNorm Select While",
        unary=f"{_GPU_UNARY} BNLL ERF ERFC ERFINV GELU_STANDARD",
        binary=f"{_GPU_BINARY} MUL_SILU",
    ),
    limits=(*_OPENCL_LIMITS, _fed_weights("ConvolutionDepthwise", "Deconvolution")),
    faults=(*_OPENCL_FAULTS, faults.tied_extreme),
    early_faults=(faults.constant_axis,),
    tested=True,
)

_VULKAN_LIMITS = (_groups, _packed_input)
_VULKAN_UNARY = f"{_GPU_UNARY} ACOS ASIN GELU_STANDARD"
_VULKAN_FAULTS = (
    faults.approximate_top_k,
    faults.cubic_resize,
    faults.integer_top_k,
    faults.negative_base,
    faults.small_logarithm,
    faults.stale_loop,
    faults.volume_sample,
    window_faults.shrunk_window,
)
_VULKAN_IMAGES = Backend(  # its only loop is a broadcast, which is judged as the BinaryOp that it comes from
    "Vulkan with images (the default build)",
    _kernels(
        f"{_GPU} ArgMax ArgMin DeconvolutionDepthwise ROIPooling", unary=_VULKAN_UNARY, binary="DIV SquaredDifference"
    ),
    limits=(*_VULKAN_LIMITS, _fed_weights("Convolution", *_DECONVOLUTIONS), _integers, _rank("Softmax", 4)),
    faults=(
        *_VULKAN_FAULTS,
        faults.batched_depthwise_deconvolution,
        faults.large_deconvolution,
        faults.too_many_rows,
        faults.top_k_of_tensor,
        faults.unpadded_scale,
        window_faults.uncounted_padding,
    ),
    early_faults=(faults.constant_axis, faults.constant_bytes, faults.short_cumsum),
    tested=True,
)
_VULKAN_BUFFERS = Backend(
    "Vulkan with buffers (built with MNN_VULKAN_IMAGE=OFF)",
    _kernels(
        f"{_GPU} ArgMax ArgMin Cast DeconvolutionDepthwise LayerNorm OneHot ROIPooling Select While",
        unary=_VULKAN_UNARY,
        binary=f"{_GPU_BINARY} DIV MUL_SILU",
    ),
    limits=(*_VULKAN_LIMITS, _bytes, _sequential_loop),
    faults=(
        *_VULKAN_FAULTS,
        faults.float_mod,
        faults.integer_mod,
        faults.missing_integer_shader,
        window_faults.counted_overhang,
        window_faults.ragged_quantized_weights,
    ),
    early_faults=(faults.constant_axis, faults.recurrent_bias, faults.short_cumsum),
    tested=True,
)

_METAL = Backend(
    "Metal",
    _kernels(
        f"{_GPU} ArgMax ArgMin Cast DeconvolutionDepthwise LayerNorm ROIAlign ROIPooling Select While",
        unary=f"{_GPU_UNARY} ACOS ASIN GELU_STANDARD",
        binary=f"{_GPU_BINARY} BITWISE_AND BITWISE_OR BITWISE_XOR DIV LOGICALOR MUL_SILU",
    ),
    limits=(
        _groups,
        _fed_weights("Convolution", *_DECONVOLUTIONS),
        _many_values,
        _packed_input,
        _resizing(4, "rounding to the nearest pixel"),
    ),
    faults=(
        faults.integer_floormod,
        faults.stale_loop,
        window_faults.ignored_same,
        window_faults.shrunk_window,
        window_faults.uncounted_padding,
    ),
    early_faults=(faults.constant_axis,),
)
_NNAPI = Backend(
    "NNAPI",
    _kernels(
        "ArgMax ArgMin Cast FloatToInt8 GatherV2 Int8ToFloat",
        unary="",
        binary=f"{_COMPARISONS} DIV LOGICALOR",
        reductions="ALL ANY",
    ),
    limits=(),
    faults=(
        faults.extra_operand,
        faults.ignored_bounds,
        faults.ignored_slope,
        faults.nnapi_resize,
        window_faults.odd_cell_first,
        window_faults.uncounted_padding,
    ),
    decomposition="copies",
    accepts_families=True,
)
_COREML = Backend(
    "CoreML",
    _kernels(
        "ArgMax BatchMatMul DeconvolutionDepthwise LayerNorm MatMul",
        unary="ACOS ACOSH ASIN ASINH ATAN ATANH CEIL COS COSH ERF GELU GELU_STANDARD LOG1P RECIPROCAL ROUND SIGN "
        "SILU SINH SQUARE TAN",
        binary=f"{_COMPARISONS} ATAN2 DIV FLOORDIV LOGICALOR MOD",
    ),
    limits=(),
    faults=(
        faults.coreml_resize,
        faults.early_reduction,
        faults.plain_layer_norm_only,
        faults.swapped_constant,
        window_faults.coreml_pool_padding,
        window_faults.ignored_end_padding,
    ),
    decomposition="copies",
    accepts_families=True,
)
_QNN = Backend(
    "QNN",
    _kernels(
        "ArgMax ArgMin BroadcastTo Cast Concat ConvertTensor ELU Flatten FloatToInt8 GatherElements GatherV2 "
        "Int8ToFloat LayerNorm MatMul Pack Padding Permute Pooling3D Reshape Sigmoid Slice Squeeze StridedSlice "
        "TopKV2 Transpose Unpack Unsqueeze",
        unary="ASIN COS GELU GELU_STANDARD SIGN SILU SQUARE",
        binary=f"{_COMPARISONS} DIV FLOORDIV FLOORMOD LOGICALOR MOD",
    )
    - {"Deconvolution", "PReLU", COPY},
    limits=(_fed_weights("Convolution"), _grouped_norm, _several_axes, _rank("LayerNorm", 4)),
    faults=(
        faults.ignored_relu,
        faults.ignored_slope,
        faults.qnn_resize,
        faults.zero_padding_only,
        window_faults.qnn_count_type,
    ),
    decomposition="none",
)

TARGETS: Mapping[str, Sequence[Backend]] = {
    "opencl": (_OPENCL_IMAGES, _OPENCL_BUFFERS),
    "vulkan": (_VULKAN_IMAGES, _VULKAN_BUFFERS),
    "metal": (_METAL,),
    "nnapi": (_NNAPI,),
    "coreml": (_COREML,),
    "qnn": (_QNN,),
}
