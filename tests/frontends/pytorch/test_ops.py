"""Each op against eager PyTorch, in both runtimes. A group of cases is one program, and a failure names its case."""

import math

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn

from mnnconv.frontends.pytorch.ops.spectral import translates_complex
from mnnconv.frontends.pytorch.ops.table import RENAMED, translates
from mnnconv.frontends.pytorch.schedule import functional
from tests.frontends.pytorch.programs import check_cases, tensor
from tests.support import targets

aten = torch.ops.aten


def sample(batch=2, side=7, length=5):
    generator = torch.Generator().manual_seed(side)
    return {
        "x": tensor(batch, length, 6),
        "y": tensor(batch, length, 6, seed=1),
        "v": tensor(6, seed=2),
        "i": torch.randint(-9, 10, (batch, length, 6), generator=generator),
        "k": torch.randint(0, 4, (batch, length, 6), generator=generator),
        "image": tensor(batch, 4, side, side + 2, seed=3),
    }


def each(names, call):
    return {name: call(getattr(torch, name, None) or getattr(F, name)) for name in names.split()}


def constant(*shape):
    return tensor(*shape, seed=len(shape) + 5)


def layers(**cases):
    """With statistics and affine parameters that are not the initial zeros and ones."""
    for layer, *_ in cases.values():
        for name, x in layer.state_dict().items():
            if x.is_floating_point():
                x.copy_(constant(*x.shape) * 0.4 if "var" not in name else constant(*x.shape).abs() + 0.5)
    return cases


ELEMENTWISE = {
    **each(
        "abs neg sign square exp expm1 exp2 erf erfc sin cos atan sinh cosh tanh asinh sigmoid floor ceil round trunc "
        "relu relu6 hardsigmoid hardswish silu mish logsigmoid gelu leaky_relu elu softplus hardtanh glu logical_not",
        lambda f: lambda x: f(x * 2),
    ),
    **each("sqrt rsqrt reciprocal log log2 log10 log1p acosh", lambda f: lambda x: f(x.abs() + 1.5)),
    **each("asin acos atanh tan", lambda f: lambda x: f(x.tanh() * 0.9)),
    **each("add sub rsub mul div atan2 maximum minimum eq ne lt le gt ge", lambda f: lambda x, v: f(x, v)),
    **each("logical_and logical_or logical_xor", lambda f: lambda i, k: f(i, k)),
    "bits": lambda i, k: (i & k, i | 5, i ^ k, ~i, k << 2, i >> k),
    "integers": lambda i, k: (i // (k + 1), i % -4, torch.fmod(i, 4), i.div(4, rounding_mode="trunc"), i**2, i.relu()),
    "rounding": lambda x: (x // 0.3, x % 0.7, x.fmod(0.7), x.div(0.3, rounding_mode="trunc"), x.round(decimals=1)),
    "promotion": lambda x, i, k: (i + x, i / 4, i * 0.5, k.sqrt(), i > 0.5, (x > 0) + 1, k.byte() < 300, k.byte() == i),
    "bools": lambda x, y: ((x > 0) + (y > 0), (x > 0) * (y > 0), (x > 0) == (y > 0), ~(x > 0)),
    "casts": lambda x, i: ((x * 3).int(), i.bool(), i.type_as(x), x.to(i), x.double().float()),
    "alpha": lambda x, y: (x.add(y, alpha=2), x.sub(y, alpha=0.5), 1 - x, 2 / (x.abs() + 1)),
    "powers": lambda x, y: (x**2, x**3, 2**x, (x.abs() + 1) ** y),
    "clamps": lambda x, y, i: (x.clamp(-0.5, 1), x.clamp(min=y), x.clamp_max(0), i.clamp(-2, 3), i.clamp(max=1.5)),
    "selects": lambda x, i: (torch.where(x > 0, i, 0.5), x.masked_fill(i > 0, -math.inf)),
    "settings": lambda x: (F.gelu(x, approximate="tanh"), F.softplus(x, 2, 1), F.elu(x, 0.5), F.leaky_relu(x, 0.3)),
    "prelu": lambda image, v: (F.prelu(image, constant(4)), F.prelu(image, constant(1)), F.prelu(image, v[:4])),
}

SHAPES = {
    "views": lambda x: (x.view(x.shape[0], -1), x.flatten(0, 1), x.unflatten(2, (-1, 3)), x.mT.reshape(-1, 3)),
    "axes": lambda x: (x[:, None].squeeze(1), x[..., :1].squeeze(), x.permute(2, 0, 1), x[0].t(), x.squeeze(2)),
    "expand": lambda x, v: (v.expand_as(x), x[:, :1].expand(2, -1, 3, -1), x.repeat(2, 1, 2, 1)),
    "slices": lambda x: (x[:, 1:-1], x[:, ::2, -3:], x[-1], x[:, -1, 2], x.narrow(1, -2, 2), x[:, : x.shape[1] // 2]),
    "pieces": lambda x: (x.split(4, 2), x.split([1, 5], -1), x.chunk(4, 2), x.unbind(2)),
    "joins": lambda x, i: (torch.cat([x, i, torch.empty(0)], 1), torch.stack([x, x + 1], -1)),
    "orders": lambda x: (x.flip(0, 2), x.roll((1, -2), (1, 2)), x.roll(4)),
    "diagonals": lambda x: (x.diagonal(1, 2, 1), x.tril(1), x.triu(-1), x.unfold(2, 3, 2)),
    "fills": lambda x: (
        torch.zeros_like(x),
        x.new_ones(x.shape[1], 2),
        torch.full((x.shape[0],), 7),
        x.new_full((), 2),
    ),
    "ranges": lambda x: (
        torch.arange(x.shape[1]),
        torch.arange(1, x.shape[1], 2.0),
        torch.arange(0, 1, 0.1) + x[0, 0, 0],
    ),
    "sizes": lambda x: (x * x.shape[1] ** -0.5, x / x.numel(), x + torch.sym_max(x.shape[1] % 4, 2), x.shape[1] * 2),
    "unbounded": lambda x: x * torch.sym_min(x.shape[1], 2**63 - 1),
    "pads": lambda image: [
        F.pad(image, (1, 2, 2, 0), mode) for mode in ("constant", "reflect", "replicate", "circular")
    ],
    "crop": lambda image: F.pad(image, (-1, 2, 1, -2), value=1.5),
    "pixels": lambda image: (F.pixel_shuffle(image, 2), F.pixel_shuffle(image[0], 2)),
    "scatters": lambda x, y: (x.slice_scatter(y[..., ::2], 2, 1, None, 2), x.select_scatter(y[:, 0], 1, -1)),
}

INDEXING = {
    "embedding": lambda k: F.embedding(k, constant(4, 3), padding_idx=0),
    "select": lambda x, k: (x.index_select(2, k[0, 0]), x.gather(2, k[:, :2, :3])),
    "index": lambda x, k: (x[:, :, k[0] - 4], x[k[0, 0] % 2, :, k[0, 1]], x[:, k[0, :2] % 3, k[0, 0]]),
    "masks": lambda x, v: (x[x > 0], x[:, :, v > 0], (x > 1).nonzero(), x.masked_select(v > 0)),
    "put": lambda x, y, k: x.index_put((k[0, 0] % 2, k[0, 1] % 3), y[0, 0], accumulate=True),
    "put_mask": lambda x, y: (x.index_put((x > 0,), torch.tensor(2.0)), x.masked_scatter(x > 0, y)),
    "scatter": lambda x, y, k: (x.scatter(2, k[..., :1], y), x.scatter(2, k, 0.5), x.scatter_add(2, k, y)),
    "reduce": lambda x, y, k: [
        x.scatter_reduce(2, k, y, kind, include_self=own) for kind in ("mean", "amax", "prod") for own in (True, False)
    ],
    "one_hot": lambda k: F.one_hot(k, 5),
    "search": lambda x, y, k: (torch.searchsorted(x.sort().values, y), torch.bucketize(k, torch.arange(3), right=True)),
    "repeats": lambda x, k: (x.repeat_interleave(2, 1), x.repeat_interleave(k[0, 0] + 1, 2)),
    "unique": lambda k: (torch.unique(k, return_inverse=True), torch.unique(k, return_counts=True)),
    "bags": lambda k: [
        F.embedding_bag(k[0, 0], constant(4, 3), torch.tensor([0, 2, 2]), mode=m) for m in ("mean", "max")
    ],
}

REDUCTIONS = {
    **each(
        "sum mean prod amax amin argmax argmin max min var std cumsum softmax log_softmax", lambda f: lambda x: f(x, 1)
    ),
    "whole": lambda x: (x.sum(), x.max(), x.argmin(), x.mean((0, 2), keepdim=True), torch.var_mean(x, correction=0)),
    "counts": lambda i: ((i > 0).sum(1), i.cumsum(-1), (i > 8).any(2), i.all(-1), i.any(), i.sum(dtype=torch.float32)),
    "norms": lambda x: [torch.linalg.vector_norm(x, order, -1) for order in (0, 1, 2, 3, math.inf)],
    "ranks": lambda x, k: (x.topk(2), x.topk(2, 1, largest=False), x.sort(1, True), k.argsort(stable=True)),
    "cumprod": lambda x: x.cumprod(2),
    "products": lambda x, y, v: (
        x @ y.mT,
        x @ v,
        v @ x.mT,
        x[0].mm(y[0].t()),
        F.linear(x, constant(3, 6), constant(3)),
    ),
    "sums": lambda x, y, v: (torch.addmm(v, x[0].t(), y[0], beta=2, alpha=3), torch.baddbmm(v, x.mT, y, beta=0)),
    "einsum": lambda x, y: torch.einsum("bic,bjc->bij", x, y),
    "distances": lambda x, y: (torch.cdist(x, y), torch.cdist(x, y, p=1)),
}

WINDOWS = {
    **layers(
        conv=(nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), groups=2), "image"),
        same=(nn.Conv2d(4, 3, (4, 2), padding="same", bias=False), "image"),
        reflecting=(nn.Conv2d(4, 3, 3, padding=1, padding_mode="reflect"), "image"),
        transposed=(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), "image"),
        batch_norm=(nn.BatchNorm2d(4), "image"),
        batch_statistics=(nn.BatchNorm2d(4, track_running_stats=False), "image"),
        instance_norm=(nn.InstanceNorm2d(4, affine=True), "image"),
        tracked_instance_norm=(nn.InstanceNorm2d(4, track_running_stats=True), "image"),
        group_norm=(nn.GroupNorm(2, 4), "image"),
        layer_norm=(nn.LayerNorm(6), "x"),
        plain_layer_norm=(nn.LayerNorm(6, elementwise_affine=False), "x"),
        rms_norm=(nn.RMSNorm(6), "x"),
    ),
    "conv1d": lambda x: (F.conv1d(x.mT, constant(2, 6, 2)), F.conv_transpose1d(x[0].t(), constant(6, 2, 3), stride=2)),
    "conv3d": lambda image: F.conv3d(image[:, None], constant(2, 1, 2, 3, 3), padding=1),
    "max_pool": lambda image: (F.max_pool2d(image, 3, 2, 1), F.max_pool2d(image, 2, return_indices=True)),
    "avg_pool": lambda image: (F.avg_pool2d(image, 3, 2, 1), F.avg_pool2d(image, 3, 1, 1, count_include_pad=False)),
    "pool1d": lambda x: (F.max_pool1d(x, 2), F.avg_pool1d(x, 3, 1)),
    "adaptive": lambda image: (F.adaptive_avg_pool2d(image, 1), F.adaptive_avg_pool2d(image, (3, 4))),
    "nearest": lambda image: (
        [F.interpolate(image, scale_factor=s) for s in (2, 3, 1.5)] + [F.interpolate(image, (5, 12))]
    ),
    "linear": lambda image: [F.interpolate(image, (9, 5), mode="bilinear", align_corners=a) for a in (False, True)],
    "scaled": lambda image: (F.interpolate(image, None, 1.5, "bilinear"), F.interpolate(image, None, 2, "bicubic")),
    "unfold": lambda image: F.unfold(image, (2, 3), (2, 1), 1, 2),
}

STATIC = {
    "ceil": lambda image: (F.max_pool2d(image, 2, ceil_mode=True), F.avg_pool2d(image, 3, 3, 1, ceil_mode=True)),
    "divisor": lambda image: F.avg_pool2d(image, 2, ceil_mode=True, divisor_override=3),
    "pool3d": lambda image: (F.max_pool3d(image, 2), F.avg_pool3d(image[:, None], 2), F.adaptive_avg_pool3d(image, 2)),
    "adaptive": lambda image: (F.adaptive_max_pool2d(image, (3, 4)), F.adaptive_avg_pool2d(image, (7, 3))),
    "exact": lambda image: F.interpolate(image, (10, 6), mode="nearest-exact"),
    "antialias": lambda image: [F.interpolate(image, (3, 12), mode=m, antialias=True) for m in ("bilinear", "bicubic")],
    "other_ranks": lambda x, image: (
        F.interpolate(x, 9, mode="linear"),
        F.interpolate(image[None], 5, mode="trilinear"),
    ),
    "grid": lambda image, x: [
        F.grid_sample(image, x.view(2, 5, 3, 2), mode, padding, align_corners=mode == "nearest")
        for mode, padding in (("bilinear", "zeros"), ("nearest", "border"), ("bicubic", "reflection"))
    ],
    "fold": lambda x: F.fold(x[:, :4], (3, 4), 2),
    "strided": lambda x: (x.as_strided((3, 4), (2, 5), 1), x.mT.as_strided((4,), (3,))),
    "diagonal_scatter": lambda x, v: x[0].diagonal_scatter(v[:5], 1),
    "pdist": lambda x: F.pdist(x[0]),
    "orders": lambda x, k: (x.kthvalue(2), x.median(1), x.median(), k.cummax(2), x.cummin(1)),
    "runs": lambda k: (k[0, 0].bincount(minlength=2), k.unique_consecutive(return_inverse=True, return_counts=True)),
    "flat": lambda x, i, v: (x.take(i), x.put(torch.tensor([3, -1]), v[:2])),
    "index_reduce": lambda x, y, k: x.index_reduce(2, k[0, 0], y, "amin"),
    "pairs": lambda x, y: (x.hypot(y), x.fmax(y.masked_fill(x > 0, math.nan)), x.fmin(y), x.copysign(y)),
    "bilinear": lambda x, y, v: (F.bilinear(x, y, constant(3, 6, 6), constant(3)), torch.addbmm(v, x.mT, y)),
    "nonzero_static": lambda x: torch.nonzero_static(x > 1.5, size=12),
}

SPECTRAL = {
    "fft": lambda x: [f(x, norm="ortho").imag for f in (torch.fft.rfft, torch.fft.fft2, torch.fft.ifft)],
    "inverse": lambda x, y: torch.fft.irfft2(torch.complex(x, y), (4, 9)),
    "parts": lambda x, y: (
        torch.complex(x, y)[:, 1:].abs(),
        torch.complex(x, y).angle(),
        torch.polar(x, y).conj().imag,
    ),
    "rotary": lambda x: torch.view_as_real(torch.view_as_complex(x.view(2, 5, 3, 2)) * torch.exp(constant(5, 3) * 1j)),
    "quotient": lambda x, y: (torch.complex(x, y) / (torch.complex(y, x) + 4) - x).real,
    "istft": lambda x, y: torch.istft(torch.complex(x, y), 8, 2, window=torch.hann_window(8)),
    "stft": lambda x: torch.stft(x.flatten(1), 8, 2, 6, torch.hann_window(6), return_complex=True).abs(),
}

quantized = torch.ops.quantized_decomposed


def _quantized_convolution(image):
    """As PT2E exports it."""
    activations, channels = (0.05, 3, -128, 127, torch.int8), (torch.full((2,), 0.01), None, 0, -127, 127, torch.int8)
    weight = quantized.dequantize_per_channel((constant(2, 4, 1, 1) * 30).to(torch.int8), *channels)
    return F.conv2d(
        quantized.dequantize_per_tensor(quantized.quantize_per_tensor(image, *activations), *activations), weight
    )


QUANTIZED = {
    "conv": _quantized_convolution,
    "fake": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 5, 0, 15),
    "channels": lambda x: torch.fake_quantize_per_channel_affine(
        x, torch.tensor([0.1, 0.03]), torch.zeros(2).int(), 0, -8, 7
    ),
}

DECOMPOSED_BY_PYTORCH = {
    **each(
        "selu celu softsign tanhshrink hardshrink softshrink frac nan_to_num normalize", lambda f: lambda x: f(x * 2)
    ),
    "logsumexp": lambda x: x.logsumexp(1),
    "lerp": lambda x, y, v: (x.lerp(y, 0.3), torch.addcmul(x, y, v), F.cosine_similarity(x, y, -1)),
    "grids": lambda x, v: (*torch.meshgrid(x[0, :, 0], v, indexing="ij"), torch.outer(v, x[0, :, 0]), x.movedim(0, 2)),
    "made": lambda x: (torch.linspace(0, 1, x.shape[2]), torch.eye(x.shape[2])),
    "index_add": lambda x, y, k: (x.index_add(2, k[0, 0], y), x.index_fill(2, k[0, 0], 3.0), x.tile(2), x.diff()),
    "lrn": lambda image: F.local_response_norm(image, 3),
    "cell": (nn.GRUCell(6, 3), "v"),
}


def _visible(x, i):
    """The second query of each batch sees no key."""
    return (i[:, None, :, :1] + i[:, None, None, :, 1] > 0) & (torch.arange(x.shape[1]) != 1)[:, None]


def _heads(x, count):
    return x.unflatten(2, (count, -1)).transpose(1, 2)


attend = F.scaled_dot_product_attention
ATTENTION = {
    "plain": lambda x, y: (attend(x, y, y), attend(x[:, :2], y, y, is_causal=True, scale=0.3)),
    "masked": lambda x, y, i: attend(_heads(x, 2), _heads(y, 2), _heads(y, 2), _visible(x, i)),
    "biased": lambda x, y: attend(x, y, y, x[..., :1].mT),
    "grouped": lambda x, y: attend(_heads(x, 6), _heads(y[..., :2], 2), _heads(y, 2), enable_gqa=True),
    "encoder": (nn.TransformerEncoderLayer(6, 2, 8, activation="gelu", batch_first=True), "x"),
}

RECURRENT = layers(
    lstm=(nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True), "x"),
    projected=(nn.LSTM(6, 4, proj_size=2, bidirectional=True), "x"),
    gru=(nn.GRU(6, 3, 2, bidirectional=True), "x"),
    tanh=(nn.RNN(6, 3, bias=False), "x"),
    relu=(nn.RNN(6, 3, nonlinearity="relu"), "x"),
)


@pytest.mark.parametrize("group", ["ELEMENTWISE", "STATIC", "SPECTRAL", "RECURRENT", "QUANTIZED"])
def test_at_fixed_sizes(group):
    check_cases(globals()[group], sample())


@pytest.mark.parametrize("group", ["SHAPES", "INDEXING", "REDUCTIONS", "WINDOWS", "ATTENTION", "DECOMPOSED_BY_PYTORCH"])
def test_at_dynamic_sizes(group):
    check_cases(globals()[group], sample(), sample(batch=3, side=10, length=4))


def test_a_program_that_was_decomposed_before_it_was_saved():
    names = "conv", "batch_norm", "instance_norm", "group_norm", "layer_norm", "max_pool", "adaptive", "linear"
    check_cases({name: WINDOWS[name] for name in names} | {"attention": ATTENTION["plain"]}, sample(), decompose=True)


def test_infinities():
    """Not at low precision, where a file's infinities become float16's largest numbers."""
    targets.active[:] = [target for target in targets.active if target[1] != "low"]
    cases = {
        "tests": lambda x, i: (x.masked_fill(i > 0, math.inf).isinf(), x.masked_fill(i > 0, math.nan).isnan()),
        "masked": lambda x, y, i: attend(x, y, y, torch.where(_visible(x, i)[:, 0], x[..., :1], -math.inf)),
    }
    check_cases(cases, sample())


def overloads():
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            arguments = [argument for argument in op._schema.arguments[1:] if not argument.is_out]
            yield op, (functional(f"aten.{packet}"), overload or "default", [a.name for a in arguments]), arguments


def test_the_core_set_is_translated_apart_from_gradients():
    core = [(op, key) for op, key, _ in overloads() if torch.Tag.core in op.tags and "backward" not in str(op)]
    assert len(core) > 170
    assert [str(op) for op, key in core if not translates.find(*key) and not translates_complex.find(*key)] == []


def test_each_default_is_that_of_the_schema():
    """A file leaves out the arguments that have their defaults."""

    def plain(default):
        listed = list(default) if isinstance(default, list | tuple) else [default]
        return {0 if n == "valid" else n for n in listed} - {None}

    wrong = []
    for op, key, arguments in overloads():
        for table in translates, translates_complex:
            if (name := table.find(*key)) and not str(op).endswith("out"):
                ours = table._translations[name].signature.parameters
                for argument in filter(lambda a: a.has_default_value() and a.name not in table._ignores, arguments):
                    parameter = ours.get(RENAMED.get(argument.name, argument.name))
                    if parameter and plain(parameter.default) != plain(argument.default_value):
                        wrong.append(f"{op}: {argument.name}")
    assert not wrong, str(wrong)
