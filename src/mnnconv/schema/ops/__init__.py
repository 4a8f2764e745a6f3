"""Each op's lowering beside its raising. `rules.py` says how they are written."""

import functools
import operator

from mnnconv.schema.ops import (
    arithmetic,
    arrays,
    boxes,
    checks,
    control,
    convolution,
    detection,
    fixed_nms,
    indexing,
    integers,
    language,
    linear,
    normalization,
    patches,
    pointwise,
    pooling,
    quantization,
    random,
    ranking,
    recurrent,
    reduction,
    sampling,
    shape,
    slicing,
)

_MODULES = (
    arithmetic,
    arrays,
    boxes,
    checks,
    control,
    convolution,
    detection,
    indexing,
    integers,
    language,
    linear,
    normalization,
    patches,
    pointwise,
    pooling,
    quantization,
    random,
    ranking,
    recurrent,
    reduction,
    sampling,
    shape,
    slicing,
    fixed_nms,
)
RULES = functools.reduce(operator.or_, (module.rules for module in _MODULES))
