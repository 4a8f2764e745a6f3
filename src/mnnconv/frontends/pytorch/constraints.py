"""The sizes for which a program holds. Export follows one path through Python's `if`s, and records the conditions.

Of those, the bounds of sizes and the equations among them are checked, such as `height % 32 == 0`. The rest nearly all
say that some size is not 0 or 1, which export assumes and a graph does not need.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from mnnconv.errors import UsageError
from mnnconv.frontends.pytorch.program import MALFORMED, Program, Symbolic
from mnnconv.ir import I32, INT_MAX, Const, Value, ops
from mnnconv.ir.ops import Binary

# A size as PyTorch writes it, where it is a symbol times a factor plus an offset.
_LINEAR = re.compile(
    r"(Add\()?(?:Mul\(Integer\((?P<factor>\d{1,9})\), )?Symbol\('(?P<symbol>\w+)'[^()]*\)\)?"
    r"(?(1), Integer\((?P<offset>-?\d{1,9})\)\))"
)
_OPERATORS: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod, "min": Binary("min"), "max": Binary("max"),
}  # fmt: skip

Condition = tuple[Value, str]


def guarded(y: Value, program: Program, inputs: Mapping[str, Value]) -> Value:
    """`y`, in a run whose `inputs` have sizes that the program holds for. Any other run fails."""
    for holds, text in (*_bounds(program, inputs), *_equations(program, inputs)):
        message = f"the program was exported for {text}"
        if isinstance(holds, Const) and not holds.array:
            raise UsageError(f"{message}; export it again with dynamic_shapes that allow these sizes")
        y = ops.Assert(message)(y, holds)
    return y


def _bounds(program: Program, inputs: Mapping[str, Value]) -> Iterator[Condition]:
    seen = set()
    for name, x in inputs.items():
        meta = program.body.metas[name]
        for axis, size in enumerate(meta.sizes if meta.number is None else [meta.number]):
            if not isinstance(size, Symbolic) or not (found := _LINEAR.fullmatch(size.text)):
                continue
            actual = x.astype(I32) if meta.number is not None else x.dim(axis)
            if isinstance(actual, Value) and size.text in seen:
                continue
            seen.add(size.text)
            what = repr(name) if meta.number is not None else f"axis {axis} of {name!r}"
            factor, offset = int(found["factor"] or 1), int(found["offset"] or 0)
            low, high = program.ranges.get(found["symbol"], (None, None))
            if low is not None and low > 2:
                yield Binary("ge")(actual, low * factor + offset), f"{what} of at least {low * factor + offset}"
            if high is not None and high * factor + offset < INT_MAX - 1:
                yield Binary("le")(actual, high * factor + offset), f"{what} of at most {high * factor + offset}"
            if factor > 1:
                multiple = f"{what} being a multiple of {factor}" + (
                    f" plus {offset % factor}" if offset % factor else ""
                )
                yield Binary("eq")(actual % factor, offset % factor), multiple


def _equations(program: Program, inputs: Mapping[str, Value]) -> Iterator[Condition]:
    """A guard is parsed, and never run. One that only equates two sizes is left to the ops that join them."""
    for guard in program.guards:
        with suppress(*MALFORMED, SyntaxError, MemoryError):
            match ast.parse(guard, mode="eval").body:
                case ast.Compare(ast.Subscript(), [ast.Eq()], [ast.Subscript()]):
                    pass
                case ast.Compare(left, [ast.Eq()], [right]):
                    yield Binary("eq")(_size(left, inputs), _size(right, inputs)), _readable(guard)
                case ast.Compare(ast.BinOp(_, ast.Mod(), ast.Constant()) as left, [ast.NotEq()], [ast.Constant(0)]):
                    yield Binary("ne")(_size(left, inputs), 0), _readable(guard)


def _size(term: ast.expr, inputs: Mapping[str, Value]) -> Any:
    match term:
        case ast.Constant(int(number)):
            return min(number, INT_MAX)  # as in `min(size, 2**63 - 1)`, from a slice to the end
        case ast.UnaryOp(ast.USub(), operand):
            return -_size(operand, inputs)
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](_size(left, inputs), _size(right, inputs))
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [left, right]):
            return _OPERATORS[name.removeprefix("sym_")](_size(left, inputs), _size(right, inputs))
        case ast.Subscript(ast.Call(ast.Attribute(argument, "size"), []), ast.Constant(int(axis))):
            return inputs[_input_name(argument)].dim(axis)
    return inputs[_input_name(term)].astype(I32)


def _input_name(term: ast.expr) -> str:
    """`batch_image` for `L['batch']['image']`."""
    match term:
        case ast.Subscript(ast.Name("L"), ast.Constant(key)):
            return str(key)
        case ast.Subscript(outer, ast.Constant(key)) | ast.Attribute(outer, key):
            return f"{_input_name(outer)}_{key!s}"
    raise ValueError("not an input")


def _readable(guard: str) -> str:
    return "inputs with " + re.sub(r"L\['(\w+)'\]", r"\1", guard).replace(".size()", ".shape")
