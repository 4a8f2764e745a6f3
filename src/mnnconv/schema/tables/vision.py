"""The parameters of resampling and detection ops."""

from __future__ import annotations

from collections.abc import Sequence

from mnnconv.schema.tables import enums
from mnnconv.schema.tables.base import I8, Floats, Table
from mnnconv.schema.tables.graph import Blob


class CropAndResize(Table):
    extrapolationValue: float = 0
    method: enums.CropAndResizeMethod = "BILINEAR"


class DetectionOutput(Table):
    classCount: int = 0
    nmsThresholdold: float = 0
    nmsTopK: int = 0
    keepTopK: int = 0
    confidenceThreshold: float = 0
    shareLocation: int = 0
    backgroundLable: int = 0
    varianceEncodedTarget: int = 0
    codeType: int = 0
    objectnessScore: float = 0.01


class DetectionPostProcessParam(Table):
    maxDetections: int = 0
    maxClassesPerDetection: int = 0
    detectionsPerClass: int = 0
    nmsScoreThreshold: float = 0
    iouThreshold: float = 0
    numClasses: int = 0
    useRegularNMS: bool = False
    centerSizeEncoding: Floats = None


class GridSample(Table):
    mode: enums.SampleMode = "BILINEAR"
    paddingMode: enums.BorderMode = "ZEROS"
    alignCorners: bool = False
    backward: bool = False


class ImageProcessParam(Table):
    filterType: enums.FilterType = "NEAREST"
    sourceFormat: enums.ImageFormatType = "RGBA"
    destFormat: enums.ImageFormatType = "RGBA"
    wrap: enums.WrapType = "CLAMP_TO_EDGE"
    mean: Floats = None
    normal: Floats = None
    transform: Floats = None
    paddingValue: I8 = 0
    shape: Sequence[int] = ()
    outputType: enums.DataType = "DT_INVALID"
    draw: bool = False


class Interp(Table):
    widthScale: float = 0
    heightScale: float = 0
    outputWidth: int = 0
    outputHeight: int = 0
    resizeType: int = 0
    alignCorners: bool = False
    halfPixelCenters: bool = False
    widthOffset: float = 0
    heightOffset: float = 0
    cubicCoeffA: float = -0.75
    ctm: enums.CoordinateTransformationMode = "NotSet"
    depthScale: float = 0
    outputDepth: int = 0
    depthOffset: float = 0


class NonMaxSuppressionV2(Table):
    pass


class PriorBox(Table):
    minSizes: Floats = None
    maxSizes: Floats = None
    aspectRatios: Floats = None
    variances: Floats = None
    flip: bool = False
    clip: bool = False
    imageWidth: int = 0
    imageHeight: int = 0
    stepWidth: int = 0
    stepHeight: int = 0
    offset: float = 0


class Proposal(Table):
    featStride: int = 0
    baseSize: int = 0
    preNmsTopN: int = 0
    afterNmsTopN: int = 0
    nmsThreshold: float = 0
    minSize: int = 0
    ratios: Blob | None = None
    scales: Blob | None = None
    anchors: Blob | None = None


class Resize(Table):
    xScale: float = 0
    yScale: float = 0


class RoiParameters(Table):
    pooledWidth: int = 0
    pooledHeight: int = 0
    spatialScale: float = 0
    samplingRatio: int = -1
    aligned: bool = False
    poolType: enums.PoolType = "AVEPOOL"
    outputGrad: bool = False
