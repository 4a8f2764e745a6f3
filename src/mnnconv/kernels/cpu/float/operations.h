/* The choices that kernels take, other than an epilogue's. */
#pragma once

#include "../kernel.h"

/* Names that start with INT_ take int32, the others float. Truth is an int32 0 or 1. From EQ on, no clip applies. */
CHOICES(operation, KEEP, ADD, SUB, MUL, DIV, FLOORDIV, MOD, FMOD, POW, MIN, MAX, SQDIFF, ATAN2, PRELU, MULTIPLY_ADD,
        STANDARDIZE, ADD_PRODUCTS, SUBTRACT_PRODUCTS, EQ, NE, LT, LE, GT, GE, SELECT, TO_INT, INT_TO_FLOAT,
        INT_ADD, INT_SUB, INT_MUL, INT_DIV, INT_FLOORDIV, INT_MOD, INT_FMOD, INT_LOWER, INT_HIGHER,
        INT_EQ, INT_NE, INT_LT, INT_LE, INT_GT, INT_GE, INT_AND, INT_OR, INT_XOR);

CHOICES(reduction, SUM, PRODUCT, HIGHEST, LOWEST);

CHOICES(conversion, FROM_UNSIGNED_BYTE, FROM_SIGNED_BYTE, TO_BYTE);

/* A GRU applies its reset gate to the state before the product with it, or to that product. */
CHOICES(cell_kind, RNN, LSTM, GRU_RESET_FIRST, GRU_RESET_LAST);
