/* What the element-wise int8 kernel can compute. */
#pragma once

#include "../kernel.h"

CHOICES(byte_operation, QUANTIZE, DEQUANTIZE, TRANSLATE, MIX, MULTIPLY);
