"""OpenCL C as a syntax tree of pycparser's."""

from __future__ import annotations

import io
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import pcpp
from pycparser import CParser, c_ast
from pycparser.c_parser import ParseError

from mnnconv.runtime.gpu.wgsl.types import NAMED, UntranslatableError

Node = Any

# The parser knows plain C. Of the address spaces only `local` matters, and it borrows a qualifier that C has.
LOCAL = "volatile"
_TYPEDEFS = ", ".join(name for name in NAMED if name not in ("char", "short", "int", "float"))
_PRELUDE = f"""
#define __attribute__(x)
#define kernel
#define global
#define constant const
#define local {LOCAL}
#define true 1
#define false 0
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define INFINITY (1.0f / 0.0f)
#define M_SQRT1_2_F 0.707106781f
#define CLK_LOCAL_MEM_FENCE 1
typedef int {_TYPEDEFS};
"""


class _Preprocessor(pcpp.Preprocessor):  # type: ignore[misc]
    def on_error(self, file: str, line: int, message: str) -> None:
        raise UntranslatableError(message)

    def on_directive_unknown(self, directive: Any, tokens: Any, *_: Any) -> bool | None:
        """Pragmas are kept. Line numbers are dropped, as the preprocessor does not follow them."""
        if directive.value == "error":
            raise UntranslatableError("".join(token.value for token in tokens))
        return None if directive.value == "pragma" else True


@lru_cache(64)
def parse(source: str) -> list[Node]:
    """The declarations of a source."""
    preprocessor, text = _Preprocessor(), io.StringIO()
    preprocessor.line_directive = None
    preprocessor.parse(_PRELUDE + source)
    preprocessor.write(text)
    try:
        declarations = CParser().parse(text.getvalue()).ext
    except ParseError as error:
        raise UntranslatableError(str(error)) from None
    return [node for node in declarations if not (isinstance(node, c_ast.Typedef) and node.name in NAMED)]


def walk(node: Node, skipped: tuple[type, ...] = ()) -> Iterator[Node]:
    """A node and all below it, but for the subtrees whose roots are of a `skipped` type."""
    pending = [node]
    while pending:
        if not isinstance(node := pending.pop(), skipped):
            yield node
            pending.extend(node)


@lru_cache(4096)
def assigned(scope: Node) -> frozenset[str]:
    """The names of the variables that may change."""
    names = set()
    for node in walk(scope):
        changes = isinstance(node, c_ast.UnaryOp) and node.op in ("++", "--", "p++", "p--", "&")
        target = node.lvalue if isinstance(node, c_ast.Assignment) else node.expr if changes else None
        while isinstance(target, c_ast.StructRef):
            target = target.name
        if isinstance(target, c_ast.ID):
            names.add(target.name)
    return frozenset(names)


def jumps(body: Node) -> bool:
    """Whether the body of a loop or a case has a `break` or a `continue` of its own."""
    loops = (c_ast.For, c_ast.While)
    breaks = any(isinstance(node, c_ast.Break) for node in walk(body, (*loops, c_ast.Switch)))
    return breaks or any(isinstance(node, c_ast.Continue) for node in walk(body, loops))
