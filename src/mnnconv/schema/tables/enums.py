"""The enums of MNN 3.6.1, and the tags of its one union."""

from typing import Annotated

from mnnconv.schema.tables.base import Scalar, Table, Union

# fmt: off
OpType = Annotated[str, Scalar("<i4", """
    AbsVal QuantizedAdd ArgMax AsString InstanceNorm BatchToSpaceND Copy BinaryOp Bnll Cast Concat Const Convolution
    ConvolutionDepthwise Crop CropAndResize ImageProcess Deconvolution DeconvolutionDepthwise Dequantize
    DetectionOutput Dropout Eltwise ELU Unique Exp ExpandDims Fill Flatten Im2Col Gather GatherV2 Im2Seq
    InnerProduct Input Interp Log LRN LSTM MatMul MoE NonMaxSuppression NonMaxSuppressionV2 Normalize Pack Padding
    Permute Pooling Power PReLU PriorBox Proposal QuantizedAvgPool QuantizedBiasAdd QuantizedConcat
    QuantizedDepthwiseConv2D QuantizedLogistic RasterAndInterpolate QuantizedMaxPool Texture RasterDiff
    QuantizedReshape QuantizedSoftmax QuantizeMaxMin QuantizeV2 Range Rank ReduceJoin Reduction ReLU ReLU6
    RequantizationRange Requantize Reshape Resize RNN ROIPooling Scale Selu Seq2Out Shape Sigmoid Size Slice SliceTf
    Softmax SpaceToBatchND SpatialProduct Col2Im Segment Squeeze StridedSlice CastLike StringSplit StringToNumber
    TanH TfQuantizedConv2D Threshold Tile TopKV2 Transpose UnaryOp Unpack Where Moments RNNSequenceGRU BatchMatMul
    Unsqueeze CosineSimilarity DepthToSpace SpaceToDepth ReverseSequence Pooling3D Convolution3D MatrixBandPart
    GatherND DetectionPostProcess UnravelIndex ScatterNd OneHot BroadcastTo Dilation2D Interp3D Raster=128
    ConvertTensor ArgMin LinSpace RandomUniform TensorArray TensorArraySize TensorArrayRead TensorArrayWrite
    TensorArrayGather TensorArrayScatter TensorArraySplit TensorArrayConcat LSTMBlockCell Reverse ROIAlign
    RandomNormal TensorArrayInsert TensorArrayErase EyeLike CumSum Det CumProd ScatterElements GatherElements Svd
    Histogram DynamicQuant Stft Plugin=256 Select ZerosLike Broastcast SetDiff1D ReluGrad Identity PoolGrad
    SoftmaxGrad Conv2DBackPropFilter TrainableParam BatchNorm ConvTranspose3D ZeroGrad Attention=299 FmhaV2 Fmhca
    SeqLen2Spatial SplitGeLU GroupNorm LinearAttention RoPE Extra=512 ConvInt8 Int8ToFloat DepthwiseConvInt8
    FloatToInt8=517 EltwiseInt8 While=600 If LayerNorm=603 GridSample
""")]

OpParameter = Annotated[Table | None, Union(Scalar("u1", """
    NONE QuantizedAdd ArgMax AsString Axis BatchNorm BinaryOp Blob CastParam Convolution2D Crop CropAndResize
    Dequantize DetectionOutput Eltwise ExpandDims Fill Flatten Gather GatherV2 InnerProduct Input Interp LRN LSTM
    MatMul NonMaxSuppressionV2 Normalize PackParam Permute Plugin Pool PRelu PriorBox Proposal QuantizedAvgPool
    QuantizedBiasAdd QuantizedConcat QuantizedLogistic QuantizedMatMul QuantizedMaxPool QuantizedRelu QuantizedRelu6
    QuantizedReshape QuantizedSoftmax QuantizeMaxMin QuantizeV2 Range Rank ReduceJoin ReductionParam Relu Relu6
    RequantizationRange Requantize Reshape Resize RoiParameters Scale Selu Size Slice SliceTf SpaceBatch
    SqueezeParam StridedSliceParam TensorConvertInfo TfQuantizedConv2D TopKV2 Transpose UnaryOp MomentsParam
    RNNParam BatchMatMulParam QuantizedFloatParam DepthSpaceParam EltwiseInt8 ReverseSequenceParam Extra Pool3D
    Convolution3D ELU DetectionPostProcessParam OneHotParam PadParam WhileParam IfParam RandomUniform LayerNorm
    TensorArray LSTMBlockCell GridSample LoopParam ImageProcessParam CumSum GroupNorm FmhaV2Param FmhcaParam
    AttentionParam StftParam LinearAttentionParam ShapeParam RoPEParam
"""))]

AvgPoolCountType = Annotated[str, Scalar("i1", "DEFAULT INCLUDE_PADDING EXCLUDE_PADDING")]
BinaryOpOperation = Annotated[str, Scalar("<i4", """
    ADD SUB MUL DIV MAX_TEMP MIN_TEMP POW REALDIV MINIMUM MAXIMUM GREATER GREATER_EQUAL LESS FLOORDIV
    SquaredDifference EQUAL LESS_EQUAL FLOORMOD MOD=19 ATAN2 LOGICALOR NOTEQUAL BITWISE_AND BITWISE_OR BITWISE_XOR
    LOGICALXOR LEFTSHIFT RIGHTSHIFT MUL_SILU
""")]
BorderMode = Annotated[str, Scalar("i1", "ZEROS CLAMP REFLECTION CUBE")]
CoordinateTransformationMode = Annotated[str, Scalar("i1", """
    NotSet AlignCorners HalfPixels PytorchHalfPixels Asymmetric TensorflowHalfPixels TensorflowCropAndResize
""")]
CropAndResizeMethod = Annotated[str, Scalar("i1", "BILINEAR NEAREST")]
DataType = Annotated[str, Scalar("<i4", """
    DT_INVALID DT_FLOAT DT_DOUBLE DT_INT32 DT_UINT8 DT_INT16 DT_INT8 DT_STRING DT_COMPLEX64 DT_INT64 DT_BOOL
    DT_QINT8 DT_QUINT8 DT_QINT32 DT_BFLOAT16 DT_QINT16 DT_QUINT16 DT_UINT16 DT_COMPLEX128 DT_HALF DT_RESOURCE
    DT_VARIANT
""")]
DepthToSpaceMode = Annotated[str, Scalar("i1", "DCR CRD")]
EltwiseType = Annotated[str, Scalar("i1", "PROD SUM MAXIMUM SUB")]
FilterType = Annotated[str, Scalar("i1", "NEAREST BILINEAR BICUBIC")]
ForwardType = Annotated[str, Scalar("i1", "CPU METAL CUDA OPENCL AUTO NNAPI OPENGLES VULKAN")]
ImageFormatType = Annotated[str, Scalar("<i4", """
    RGBA RGB BGR GRAY BGRA YCrCb YUV HSV XYZ BGR555 BGR565 YUV_NV21 YUV_NV12 YUV_I420 HSV_FULL
""")]
DataFormat = Annotated[str, Scalar("i1", "NCHW NHWC NC4HW4 NHWC4 UNKNOWN")]
ModeFormat = Annotated[str, Scalar("i1", "TENSORFLOW TFLITE")]
NetSource = Annotated[str, Scalar("i1", "CAFFE TENSORFLOW TFLITE ONNX TORCH")]
PadMode = Annotated[str, Scalar("i1", "CAFFE VALID SAME")]
PadValueMode = Annotated[str, Scalar("i1", "CONSTANT REFLECT SYMMETRIC EDGE")]
PoolPadType = Annotated[str, Scalar("i1", "CAFFE VALID SAME")]
PoolType = Annotated[str, Scalar("i1", "MAXPOOL AVEPOOL")]
QuantizeAlgo = Annotated[str, Scalar("i1", "DEFAULT OVERFLOW_AWARE WINOGRAD_AWARE")]
QuantizeMode = Annotated[str, Scalar("i1", "MIN_COMBINED MIN_FIRST SCALED")]
ReductionType = Annotated[str, Scalar("i1", "SUM ASUM SUMSQ MEAN MAXIMUM MINIMUM PROD ANY ALL")]
SampleMode = Annotated[str, Scalar("i1", "BILINEAR NEAREST")]
ScaleStorageType = Annotated[str, Scalar("i1", "FP32 FP16")]
SparseAlgo = Annotated[str, Scalar("i1", "RANDOM SIMD_OC")]
UnaryOpOperation = Annotated[str, Scalar("<i4", """
    ABS NEG FLOOR CEIL SQUARE SQRT RSQRT EXP LOG SIN COS TAN ASIN ACOS ATAN RECIPROCAL LOG1P BNLL ACOSH SINH ASINH
    ATANH SIGN ROUND COSH ERF ERFC ERFINV EXPM1 SIGMOID TANH HARDSWISH GELU GELU_STANDARD SILU
""")]
Usage = Annotated[str, Scalar("i1", "INFERENCE TRAIN INFERENCE_STATIC")]
WrapType = Annotated[str, Scalar("i1", "CLAMP_TO_EDGE ZERO REPEAT")]
# fmt: on
