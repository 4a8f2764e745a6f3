"""Activation-aware scaling: the columns of a matrix are multiplied by factors that its inputs are divided by.

What gives those inputs takes the division into its own weights, so the float model is unchanged.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mnnconv.ir.packed import PackedWeights
from mnnconv.llm.architecture import Architecture
from mnnconv.llm.quantization.costs import Directions, Sensitivity
from mnnconv.llm.quantization.formats import stored_bytes
from mnnconv.llm.weights import Ends, Layer, Linear, Matrix, Norm, rows_of
from mnnconv.quantize.bit_allocation import Choice
from mnnconv.quantize.block_rounding import compensated_blocks, expected_error
from mnnconv.quantize.moments import Factors, balancing_scales
from mnnconv.quantize.weight_formats import Format

#: The matrices that read each input of a layer, by the name of the first. "up" and "value" divide by the factors of
#: "down" and "output", so they come after those.
READERS = {"down": ("down",), "gate": ("gate", "up"), "output": ("output",), "query": ("query", "key", "value")}
# The limits of the factors. No activation more than doubles, which the headroom for float16 allows.
_LEAST, _MOST = 0.5, 8.0


@dataclass(frozen=True)
class Problem:
    """Rounding `weights * scales`."""

    weights: np.ndarray
    #: Of the scaled weights.
    hessian: np.ndarray
    scales: np.ndarray
    #: See `Sensitivity`.
    rows: np.ndarray

    def choices(self, formats: Sequence[Format]) -> list[Choice]:
        """With the KL divergence that each format is expected to add."""
        factors, sample = self._factors(formats[0]), self.weights[self.rows] * self.scales
        errors = [expected_error(sample, factors, format.bits, self._block(format)) for format in formats]
        return [
            Choice(f, stored_bytes(self.weights.shape, f), error / 2) for f, error in zip(formats, errors, strict=True)
        ]

    def rounded(self, format: Format) -> PackedWeights:
        return compensated_blocks(self.weights, self._factors(format), format.bits, self.scales)

    def _factors(self, format: Format) -> Factors:
        return Factors.of(self.hessian, self._block(format))

    def _block(self, format: Format) -> int:
        return format.block or len(self.scales)


Problems = Iterator[tuple[str, Problem]]


def layer_problems(
    architecture: Architecture, layer: Layer, inputs: dict[str, Directions], sensitivities: Mapping[str, Sensitivity]
) -> Problems:
    """For each matrix of `layer`. It empties `inputs`, to free their memory."""
    linears = layer.linears()
    for first, names in READERS.items():
        hessians = [inputs[first].hessian(sensitivities[name]) for name in names]
        del inputs[first]
        matrices, rows = [linears[name].weights for name in names], [sensitivities[name].rows for name in names]
        owners = _value_channels(architecture) if first == "output" else None
        yield from zip(names, _balanced(matrices, hessians, rows, owners), strict=True)


def rounded_layer(architecture: Architecture, layer: Layer, problems: Problems, formats: Mapping[str, Format]) -> Layer:
    linears, scales = layer.linears(), {}
    for name, problem in problems:
        scales[name], bias = problem.scales, linears[name].bias
        if name in ("up", "value"):
            divisors = scales["down"] if name == "up" else scales["output"][_first_readers(architecture)]
            problem = replace(problem, weights=problem.weights / divisors[:, None])
            bias = None if bias is None else bias / divisors
        linears[name] = Linear(problem.rounded(formats[name]), bias)
    return replace(
        layer.with_linears(linears),
        attention_norm=_divided(layer.attention_norm, scales["query"]),
        mlp_norm=_divided(layer.mlp_norm, scales["gate"]),
    )


def ends_problems(
    ends: Ends, head_inputs: Directions, gradients: Directions, sensitivities: Mapping[str, Sensitivity]
) -> Problems:
    """`gradients` are those at the rows that are looked up. They meet a row's error as inputs do at the head."""
    head, lookup = sensitivities["head"], sensitivities["embeddings"]
    hessian, rows = head_inputs.hessian(head), head.rows
    if ends.embeddings is None:
        hessian += gradients.hessian(lookup)
        rows = np.concatenate([rows, lookup.rows])
    else:
        yield "embeddings", next(_balanced([ends.embeddings], [gradients.hessian(lookup)], [lookup.rows]))
    yield "head", next(_balanced([ends.head.weights], [hessian], [rows]))


def rounded_ends(ends: Ends, problems: Problems, formats: Mapping[str, Format]) -> Ends:
    packed, scales = {}, {}
    for name, problem in problems:
        packed[name], scales[name] = problem.rounded(formats[name]), problem.scales
    return Ends(
        embeddings=packed.get("embeddings"),
        scale=ends.scale / scales.get("embeddings", scales["head"]),
        norm=_divided(ends.norm, scales["head"]),
        head=Linear(packed["head"], ends.head.bias),
    )


def _balanced(
    matrices: Sequence[Matrix],
    hessians: Sequence[np.ndarray],
    rows: Sequence[np.ndarray],
    owners: np.ndarray | None = None,
) -> Iterator[Problem]:
    """Matrices that read the same inputs. Inputs with the same owner share a factor. The Hessians are changed."""
    activations = np.array([hessian.diagonal() for hessian in hessians])
    weights = np.array([np.square(rows_of(*sample)).mean(0) for sample in zip(matrices, rows, strict=True)])
    if owners is not None:
        activations, weights = (
            np.array([np.bincount(owners, row)[owners] for row in x]) for x in (activations, weights)
        )
    scales = balancing_scales(activations, weights).clip(_LEAST, _MOST)
    for matrix, hessian, sampled in zip(matrices, hessians, rows, strict=True):
        assert isinstance(matrix, np.ndarray)
        hessian /= scales
        hessian /= scales[:, None]
        yield Problem(matrix, hessian, scales, sampled)


def _value_channels(architecture: Architecture) -> np.ndarray:
    """For each channel of the attention's result, the channel of the values that it comes from."""
    channels = np.arange(architecture.kv_heads * architecture.head_size).reshape(architecture.kv_heads, 1, -1)
    return channels.repeat(architecture.heads // architecture.kv_heads, 1).ravel()


def _first_readers(architecture: Architecture) -> np.ndarray:
    """For each channel of the values, a channel of the attention's result that comes from it."""
    return np.unique(_value_channels(architecture), return_index=True)[1]


def _divided(norm: Norm, scales: np.ndarray) -> Norm:
    return replace(norm, gamma=norm.gamma / scales)
