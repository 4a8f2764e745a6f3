"""Einstein summation, as transposes and matrix products."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mnnconv.ir import F32, Value, build, ops, sizes
from mnnconv.ir.types import require

_TERM = r"[A-Za-z]*(\.\.\.)?[A-Za-z]*"


@dataclass(frozen=True)
class _Term:
    """A tensor with a label for each axis. The axes of an ellipsis are labelled "-1", "-2"... from its end."""

    value: Value
    labels: tuple[str, ...]

    def ordered(self, labels: Sequence[str]) -> Value:
        """With its axes in the order of `labels`, and a new one of size 1 for each label that it lacks."""
        moved = self.value.transpose([self.labels.index(label) for label in labels if label in self.labels])
        return moved.unsqueeze(*(axis for axis, label in enumerate(labels) if label not in self.labels))

    def sizes(self, labels: Sequence[str]) -> list[int | Value]:
        return [self.value.dim(self.labels.index(label)) for label in labels]

    def summed(self, kept: Collection[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Term(build.reduce("sum", self.value, axes), tuple(label for label in self.labels if label in kept))


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    """NumPy's `einsum`. Operands are contracted in pairs, from the left."""
    equation = "".join(equation.split())
    require(re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", equation), f"{equation!r} is not an equation")
    left, arrow, right = equation.partition("->")
    require(left.count(",") + 1 == len(operands), f"{equation!r} does not fit {len(operands)} operands")
    terms = [_Term(x, _labels(text, x.rank)) for text, x in zip(left.split(","), operands, strict=True)]
    ellipsis_rank = len({label for term in terms for label in term.labels if not label.isalpha()})
    if not arrow:
        right = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    output_rank = len(right.replace("...", "")) + ellipsis_rank if "..." in right else len(right)
    wanted = _labels(right, output_rank)
    every = {label for term in terms for label in term.labels}
    require(len(set(wanted)) == len(wanted) and every.issuperset(wanted), f"{equation!r} has a bad output")
    result, *others = map(_diagonal, terms)
    while others:
        term, *others = others
        result = _contract(result, term, {*wanted, *(label for other in others for label in other.labels)})
    return result.summed(wanted).ordered(wanted)


def _labels(text: str, rank: int) -> tuple[str, ...]:
    before, ellipsis, after = text.partition("...")
    count = rank - len(before) - len(after)
    require(count == 0 or (ellipsis and count > 0), f"{text!r} does not fit rank {rank}")
    return (*before, *map(str, range(-count, 0)), *after)


def _diagonal(term: _Term) -> _Term:
    """Leaves one axis for each label. With two axes of size n merged, their diagonal is every (n + 1)th element."""
    for label in dict.fromkeys(term.labels):
        while term.labels.count(label) > 1:
            pair = [axis for axis, other in enumerate(term.labels) if other == label][:2]
            rest = [axis for axis in range(term.value.rank) if axis not in pair]
            size = term.value.dim(pair[0])
            merged = term.value.transpose([*rest, *pair]).reshape(*[0] * len(rest), -1)
            picked = ops.Gather(len(rest), negative=False)(merged, build.arange(size) * (size + 1))
            term = _Term(picked, (*(term.labels[axis] for axis in rest), label))
    return term


def _contract(a: _Term, b: _Term, kept: Collection[str]) -> _Term:
    """The product of two terms, summed over the labels that are not `kept`."""
    # An axis of size 1 broadcasts, so the other side's axis is summed alone.
    both = {label for label in a.labels if label in b.labels}
    both -= {label for label in both if (a.sizes([label]) == [1]) != (b.sizes([label]) == [1])}
    a, b = a.summed({*kept, *both}), b.summed({*kept, *both})
    inner = [label for label in a.labels if label not in kept]
    if not inner or a.value.dtype != F32:
        labels = tuple(dict.fromkeys(a.labels + b.labels))
        return _Term(a.ordered(labels) * b.ordered(labels), labels).summed(kept)
    if len(inner) > 1:
        a = _with_equal_sizes(a, b, inner)
    batch = [label for label in a.labels if label in b.labels and label in kept]
    rows, columns = [x for x in a.labels if x not in b.labels], [x for x in b.labels if x not in a.labels]
    if not batch and rows:  # as for a dense layer, the rows' axes need not be merged
        left, keep = _matrix(a, rows[:-1], rows[-1:], inner), len(rows)
        dims = b.sizes(columns)
    else:
        left, keep = _matrix(a, batch, rows, inner), len(batch)
        dims = a.sizes(rows) + b.sizes(columns)
    product = ops.MatMul()(left, _matrix(b, batch, inner, columns))
    if len(columns) != 1 or product.rank != keep + len(dims) or not rows:
        product = product.reshape(*[0] * keep, *dims)
    return _Term(product, (*batch, *rows, *columns))


def _with_equal_sizes(a: _Term, b: _Term, labels: Sequence[str]) -> _Term:
    """Once these axes are merged, a product cannot tell sizes of [1, n] from [n, 1], which broadcast."""
    x = a.value
    for label in labels:
        own, other = (sizes.dims(term.value)[term.labels.index(label)] for term in (a, b))
        if own != other and not (isinstance(own, int) and isinstance(other, int)):
            equal = ops.Binary("eq")(*a.sizes([label]), *b.sizes([label]))
            x = ops.Assert(f"the sizes of the axis {label!r} differ; broadcasting one needs static sizes")(x, equal)
    return _Term(x, a.labels)


def _matrix(term: _Term, batch: Sequence[str], rows: Sequence[str], columns: Sequence[str]) -> Value:
    x = term.ordered([*batch, *rows, *columns])
    if len(rows) == len(columns) == 1:
        return x
    return x.reshape(*[0] * len(batch), build.volume(term.sizes(rows)), build.volume(term.sizes(columns)))
