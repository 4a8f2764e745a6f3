"""The fused ops of onnxruntime's own domain."""

import numpy as np
import pytest

from tests.frontends.onnx.models import Fixed, check_op, integers
from tests.support import randn

X = randn(2, 3, 8)
VECTORS = [Fixed(randn(8, seed=seed)) for seed in range(3)]
MASKS = {
    "none": None,
    "lengths": np.array([3, 1], np.int32),
    "ends and starts": np.array([3, 2, 1, 0], np.int32),
    "keys": np.array([[1, 1, 0], [1, 0, 1]], np.int32),
    "pairs": np.tril(np.ones((2, 3, 3), np.int32)),
}


def check_fused(op, *inputs, **settings):
    check_op(f"com.microsoft.{op}", *inputs, **{"unknown": (0, 1)} | settings)


def test_activations():
    check_fused("Gelu", X)
    check_fused("BiasGelu", X, VECTORS[0])
    check_fused("FastGelu", X, VECTORS[0])
    check_fused("QuickGelu", X, alpha=1.5)


@pytest.mark.parametrize(("name", "parameters"), [("Relu", []), ("Clip", [0.0, 1.0]), ("HardSigmoid", [0.3, 0.4])])
def test_convolution(name, parameters):
    inputs = randn(1, 2, 4, 4), Fixed(randn(8, 2, 3, 3)), VECTORS[0], randn(1, 8, 2, 2)
    check_fused("FusedConv", *inputs, activation=name, activation_params=parameters or None)


def test_products():
    check_fused("FusedGemm", X[0], Fixed(randn(8, 8)), VECTORS[0], activation="LeakyRelu", activation_alpha=0.2)
    check_fused("FusedMatMul", X, randn(2, 4, 8), transB=1, alpha=0.5)
    check_fused("FusedMatMul", randn(3, 2, 4, 5), randn(2, 4, 3, 6), transA=1, transBatchA=1)


def test_normalisations():
    check_fused("SkipLayerNormalization", X, randn(2, 3, 8, seed=1), *VECTORS, outputs=["y", "", "", "sum"])
    check_fused("SkipSimplifiedLayerNormalization", X, randn(2, 3, 8, seed=1), VECTORS[0], epsilon=0.1)
    check_op("SimplifiedLayerNormalization", X, VECTORS[0], epsilon=0.1, opset=17)


def test_embeddings():
    tokens, segments = (integers(2, 3, low=0, high=high, dtype=np.int32) for high in (9, 1))
    tables = [Fixed(randn(rows, 8)) for rows in (10, 5, 2)]
    mask = np.array([[1, 1, 0], [1, 0, 0]], np.int32)
    check_fused("EmbedLayerNormalization", tokens, segments, *tables, *VECTORS[:2], mask, outputs=3)


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_attention(mask):
    check_fused("Attention", X, Fixed(randn(8, 24) / 3), Fixed(randn(24)), mask, num_heads=2)


def test_causal_attention_with_a_past():
    weights = Fixed(randn(8, 24) / 3), Fixed(randn(24))
    check_fused("Attention", X, *weights, None, randn(2, 2, 2, 5, 4), num_heads=2, unidirectional=1, outputs=2)
    check_fused("Attention", X, *weights, None, None, randn(1, 2, 3, 3), num_heads=2, qkv_hidden_sizes=[6, 6, 12])


def test_multi_head_attention():
    keys, values = randn(2, 3, 8, seed=1), randn(2, 3, 8, seed=2)
    check_fused("MultiHeadAttention", X, keys, values, Fixed(randn(24)), MASKS["keys"], num_heads=2, scale=0.3)
    pasts = randn(2, 2, 5, 4), randn(2, 2, 5, 4, seed=1)
    check_fused("MultiHeadAttention", X, keys, values, None, None, None, *pasts, num_heads=2, outputs=3)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [np.array([2]), integers(2, 3, low=0, high=8)], ids=["offset", "each"])
def test_rotary_embedding(interleaved, positions):
    tables = Fixed(randn(9, 2)), Fixed(randn(9, 2, seed=1))
    check_fused("RotaryEmbedding", X, positions, *tables, interleaved=interleaved)
    check_fused("RotaryEmbedding", X, positions, *tables, interleaved=interleaved, num_heads=1, rotary_embedding_dim=4)
