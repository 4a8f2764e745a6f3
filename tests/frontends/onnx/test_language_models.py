"""The ops of onnxruntime's language-model exports."""

import numpy as np
import pytest

import mnnconv
from tests.frontends.onnx.models import Fixed, check, check_op, integers, parse, reference, saved, single
from tests.support import check_model, randn

HEADS, SHARED, WIDTH = 4, 2, 16
ANGLES = np.outer(range(12), 0.7 ** np.arange(WIDTH // 2)).astype(np.float32)
COS, SIN = Fixed(np.cos(ANGLES)), Fixed(np.sin(ANGLES))
#: The number of queries, the size of the past buffer, and the length of each sequence.
PROMPT, PADDED, TOKEN, CHUNK, BUFFER = (3, 0, [3]), (4, 0, [4, 2]), (1, 5, [6, 3]), (2, 3, [5]), (1, 8, [4, 6])


def grouped(step, *more, packed=False, past_type=np.float32, **attributes):
    queries, past, lengths = step
    batch, sizes = len(lengths), [HEADS + 2 * SHARED] if packed else [HEADS, SHARED, SHARED]
    qkv = [randn(batch, queries, heads * WIDTH, seed=i) for i, heads in enumerate(sizes)] + [None] * (3 - len(sizes))
    pasts = [randn(batch, SHARED, past, WIDTH // (2 if past_type == np.uint8 else 1), seed=i) for i in range(2)]
    pasts = [x if past_type == np.float32 else (x * 30).astype(int).astype(past_type) for x in pasts]
    inputs = *qkv, *pasts, np.int32(lengths) - 1, np.array(max(lengths), np.int32), *more
    settings = {"outputs": 3, "num_heads": HEADS, "kv_num_heads": SHARED} | attributes
    return single("com.microsoft.GroupQueryAttention", *inputs, **settings)


@pytest.mark.parametrize("step", [PROMPT, PADDED, TOKEN, CHUNK, BUFFER])
def test_grouped_attention_and_its_cache(step):
    check(*grouped(step, COS, SIN, do_rotary=1))


NO_TABLES = None, None, None
SCALES = Fixed(0.2 + np.abs(randn(1, SHARED, 1, WIDTH)) / 5)


def quantized(kind, bits, dtype):
    return {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits, "past_type": dtype}


@pytest.mark.parametrize(
    ("more", "attributes"),
    [
        ((), {"packed": True, "scale": 0.4, "local_window_size": 2}),
        ((COS, SIN, np.int64([[7, 9]])), {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 1.5}),
        ((*NO_TABLES, randn(1, HEADS, 2, 5), randn(HEADS)), {}),
        ((), {"smooth_softmax": 1, "qk_output": 2, "outputs": 4}),
        ((), {"qk_output": 1, "outputs": 4}),
        ((), {"causal": 0}),
        ((*NO_TABLES, None, None, *[Fixed(np.float32([0.03]))] * 2), quantized("PER_TENSOR", 8, np.int8)),
        ((*NO_TABLES, None, None, SCALES, SCALES), quantized("PER_CHANNEL", 4, np.uint8)),
        ((*NO_TABLES, *[None] * 6, np.int32([2])), {}),
    ],
    ids=lambda x: " ".join(x) if isinstance(x, dict) else "",
)
def test_grouped_attention_options(more, attributes):
    check(*grouped(CHUNK, *more, **attributes))


def test_grouped_attention_with_normalised_heads():
    """onnxruntime has this only on a GPU, so it is given queries and keys that are normalised already."""
    gamma, (plain, feeds) = randn(WIDTH), grouped(CHUNK)
    normalised = {}
    for name, epsilon in ("x0", 1e-6), ("x1", 0.5):
        x = feeds[name].reshape(-1, WIDTH)
        normalised[name] = (x / np.sqrt((x * x).mean(1, keepdims=True) + epsilon) * gamma).reshape(feeds[name].shape)
    with saved(plain) as path:
        (expected,) = reference(path, [feeds | normalised])
    with saved(grouped(CHUNK, *[None] * 7, Fixed(gamma), Fixed(gamma), k_norm_epsilon=0.5)[0]) as path:
        check_model(path, feeds, expected)


DECODER = """g (float[b,s,64] q, float[b,s,32] k, float[b,2,p,16] past_k, float[b,2,p,16] past_v, int64[b,t] mask)
=> (y, present_k, present_v, z) <int64[1] axes = {1}, int64[1] one = {1}, int64 second = {1}> {
    counts = ReduceSum(mask, axes)
    last = Sub(counts, one)
    last32 = Cast <to = 6> (last)
    shape = Shape(mask)
    total = Gather(shape, second)
    total32 = Cast <to = 6> (total)
    y, present_k, present_v = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2, do_rotary = 1> (
        q, k, k, past_k, past_v, last32, total32, cos, sin)
    z = com.microsoft.MultiHeadAttention <num_heads = 4, unidirectional = 1> (q, y, y)
}"""


def test_a_decoder_of_any_length_runs_on_the_attention_kernel(tmp_path):
    def feeds(queries, past):
        cache = {name: randn(1, 2, past, 16, seed=i) for i, name in enumerate(("past_k", "past_v"))}
        return cache | {
            "q": randn(1, queries, 64),
            "k": randn(1, queries, 32),
            "mask": np.ones((1, past + queries), int),
        }

    model = parse(DECODER, cos=COS.array, sin=SIN.array)
    assert not check(model, feeds(4, 0), feeds(1, 4), feeds(1, 5), feeds(3, 6)).module_reasons
    with saved(model) as source:
        session = mnnconv.Session(mnnconv.convert(source, tmp_path / "m.mnn").path)
    assert sum(step.op == "Attention" for step in session.profile(feeds(3, 6))) == 2


def test_packed_multi_head_attention():
    """onnxruntime takes these forms only on a GPU, so it is given the tensors apart."""
    packed = randn(2, 5, HEADS, 3, 8)
    q, k, v = (packed[:, :, :, i].reshape(2, 5, -1) for i in range(3))
    model, feeds = single("com.microsoft.MultiHeadAttention", q, k, v, num_heads=HEADS)
    with saved(model) as path:
        (expected,) = reference(path, [feeds])
    for inputs in [packed], [q, packed[:, :, :, 1:].copy()]:
        model, feeds = single("com.microsoft.MultiHeadAttention", *inputs, num_heads=HEADS)
        with saved(model) as path:
            check_model(path, feeds, expected)


@pytest.mark.parametrize("layout", [0, 1])
def test_multimodal_rotation(layout):
    positions = integers(3, 2, 5, low=0, high=11)
    settings = {"mrope_section": [4, 2, 2], "mrope_layout": layout, "num_heads": 2, "rotary_embedding_dim": WIDTH}
    check_op("com.microsoft.MRotaryEmbedding", randn(2, 5, 2 * WIDTH), positions, COS, SIN, **settings)


def test_weights_in_reordered_groups():
    packed, groups = integers(8, 2, 8, low=0, high=255, dtype=np.uint8), np.random.default_rng(0).permutation(32) // 16
    inputs = Fixed(packed), Fixed(randn(16)), None, Fixed(groups, np.int32)
    check_op("com.microsoft.MatMulNBits", randn(3, 32), *inputs, K=32, N=8, block_size=16)


SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "swiglu_limit": 2.0, "activation_alpha": 1.7}


@pytest.mark.parametrize(
    "attributes", [SWIGLU | {"activation_beta": 1.0}, {"activation_type": "gelu", "normalize_routing_weights": 1}]
)
def test_mixture_of_experts(attributes):
    first = 12 if "swiglu_fusion" in attributes else 6
    layers = map(Fixed, (randn(4, first, 8), randn(4, first), randn(4, 8, 6), randn(4, 8)))
    check_op("com.microsoft.MoE", randn(1, 5, 8), randn(5, 4), *layers, k=2, **attributes)


@pytest.mark.parametrize(("bits", "blocks"), [(8, ()), (4, (2,))])
def test_quantized_mixture_of_experts(bits, blocks):
    layers = []
    for rows in 64, 32:
        packed = integers(3, rows, 4 * bits, low=0, high=255, dtype=np.uint8)
        layers += map(Fixed, (packed, np.abs(randn(3, rows, *blocks)) / 2**bits, randn(3, rows)))
    settings = SWIGLU | {"k": 2, "expert_weight_bits": bits, "normalize_routing_weights": 1}
    settings |= {"block_size": 16} if blocks else {}
    check_op("com.microsoft.QMoE", randn(5, 32), randn(5, 3), *layers, **settings)


@pytest.mark.parametrize("rule", ["linear", "gated_delta"])
def test_linear_attention(rule):
    qkv = randn(2, 3, 16), randn(2, 3, 8) / 2, randn(2, 3, 6)
    gates = (-np.abs(randn(2, 3, 2)), np.abs(randn(2, 3, 2, seed=1))) if rule != "linear" else ()
    settings = {"q_num_heads": 4, "kv_num_heads": 2, "update_rule": rule, "outputs": 2}
    check_op("com.microsoft.LinearAttention", *qkv, randn(2, 2, 4, 3), *gates, **settings)


def test_causal_convolution_and_gated_norm():
    layer = Fixed(randn(4, 1, 3)), Fixed(randn(4))
    check_op("com.microsoft.CausalConvWithState", randn(2, 4, 5), *layer, randn(2, 4, 2), activation="silu", outputs=2)
    check_op("com.microsoft.CausalConvWithState", randn(2, 4, 1), *layer, dilation=2, outputs=2)
    check_op("com.microsoft.GatedRMSNorm", randn(2, 3, 8), Fixed(randn(4)), randn(2, 3, 8, seed=1))
