"""Translating expressions, and the types that declarations name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import ChainMap
from dataclasses import replace
from functools import lru_cache

from pycparser import c_ast

from mnnconv.runtime.gpu.wgsl import builtins, operators
from mnnconv.runtime.gpu.wgsl.memory import Pointer, Storage
from mnnconv.runtime.gpu.wgsl.operators import convert
from mnnconv.runtime.gpu.wgsl.parsing import Node
from mnnconv.runtime.gpu.wgsl.places import Element, Member, Operand, Place, Variable, member, plain, pointer
from mnnconv.runtime.gpu.wgsl.types import (
    BOOL,
    FLOAT,
    INT,
    NAMED,
    UINT,
    VOID,
    Array,
    Number,
    PointerTo,
    Type,
    UntranslatableError,
)
from mnnconv.runtime.gpu.wgsl.values import Value, Writer, constant, integer, vector


class Expressions(ABC):
    def __init__(self, target: builtins.Target) -> None:
        self.target = target
        self.out = Writer()
        self.types: dict[str, Type] = {"void": VOID, **NAMED}
        self.scope: ChainMap[str, Operand | Place] = ChainMap()

    @abstractmethod
    def call(self, name: str, arguments: list[Operand]) -> Value: ...

    def type_of(self, node: Node) -> Type:
        if isinstance(node, c_ast.PtrDecl):
            return PointerTo(self.type_of(node.type))
        if isinstance(node, c_ast.ArrayDecl):
            return Array(self.type_of(node.type), int(self.value(node.dim)) if node.dim else 0)
        if not isinstance(node, c_ast.IdentifierType):
            return self.type_of(node.type)
        if (name := " ".join(node.names)) not in self.types:
            raise UntranslatableError(f"unknown type {name}")
        return self.types[name]

    def value(self, node: Node) -> Value:
        return plain(self.operand(node))

    def operand(self, node: Node) -> Operand:
        x = self._evaluate(node)
        return x.read(self.out) if isinstance(x, Place) else x

    def condition(self, node: Node) -> Value:
        x = self.operand(node)
        return constant(BOOL, x.memory is not None) if isinstance(x, Pointer) else x

    def coerced(self, x: Operand, t: Type) -> Operand:
        if not isinstance(t, PointerTo):
            return convert(plain(x), t)
        if isinstance(x, Value) and int(x) == 0:
            return Pointer(None, t.target, x)
        return pointer(x).cast(self.out, t.target)

    def _evaluate(self, node: Node) -> Operand | Place:
        match type(node).__name__:
            case "ID":
                if node.name not in self.scope:
                    raise UntranslatableError(f"unknown name {node.name}")
                return self.scope[node.name]
            case "Constant":
                return _literal(node.value.lower(), node.type in ("float", "double"))
            case "BinaryOp" if node.op in ("&&", "||"):
                return self._logical(node)
            case "BinaryOp":
                return self._binary(node.op, self.operand(node.left), self.operand(node.right))
            case "ArrayRef":
                return Element(pointer(self.operand(node.name)).moved(self.out, self.value(node.subscript)))
            case "StructRef":
                whole, name = self._evaluate(node.name), node.field.name
                return Member(whole, name) if isinstance(whole, Place) else member(self.out, plain(whole), name)
            case "UnaryOp":
                return self._unary(node)
            case "TernaryOp":
                return self._choice(node)
            case "Cast":
                return self._cast(self.type_of(node.to_type), node.expr)
            case "FuncCall":
                return self.call(node.name.name, [self.operand(x) for x in (node.args.exprs if node.args else [])])
            case "Assignment":
                place, x = self._place(node.lvalue), self.operand(node.rvalue)
                place.write(self.out, x if node.op == "=" else self._binary(node.op[:-1], place.read(self.out), x))
                return place
            case "ExprList":
                return [self._evaluate(x) for x in node.exprs][-1]
        raise UntranslatableError(f"cannot translate a {type(node).__name__}")

    def effect(self, node: Node) -> None:
        """Translate an expression whose value is not used."""
        self._evaluate(node)

    def _place(self, node: Node) -> Place:
        place = self._evaluate(node)
        if not isinstance(place, Place):
            raise UntranslatableError("expected something to assign to")
        return place

    def _binary(self, op: str, a: Operand, b: Operand) -> Operand:
        if isinstance(a, Pointer) and op in ("+", "-"):
            return a.moved(self.out, operators.unary(op, convert(plain(b), INT)))
        if isinstance(a, Pointer) and op in ("==", "!=") and int(plain(b)) == 0:
            return constant(BOOL, (a.memory is None) == (op == "=="))
        a, b = plain(a), plain(b)
        divides_floats = op == "/" and (a.number.floating or b.number.floating)
        if self.target.exact and divides_floats and (a.known is None or b.known is None):
            return builtins.from_library(self.out, "divide", [a, b])
        return operators.binary(self.out, op, a, b)

    def _unary(self, node: Node) -> Operand | Place:
        if node.op == "*":
            return Element(pointer(self.operand(node.expr)))
        if node.op == "&":
            return _address(self._place(node.expr))
        if node.op in ("++", "--", "p++", "p--"):
            place = self._place(node.expr)
            old = self.fixed(place.read(self.out), "old")
            place.write(self.out, self._binary(node.op[-1], old, integer(1)))
            return old if node.op.startswith("p") else place
        if node.op == "sizeof":
            raise UntranslatableError("cannot translate sizeof")
        return operators.unary(node.op, self.condition(node.expr))

    def fixed(self, x: Operand, name: str) -> Operand:
        """`x` as it is now, whatever is assigned later."""
        return replace(x, position=self.out.let(x.position, name)) if isinstance(x, Pointer) else self.out.let(x, name)

    def _cast(self, t: Type, node: Node) -> Operand:
        """The parser takes a vector literal for a cast of a list."""
        if not (isinstance(t, Number) and t.lanes > 1 and isinstance(node, c_ast.ExprList)):
            return self.coerced(self.operand(node), t)
        lanes = [convert(x, Number(t.scalar)) for part in node.exprs for x in self.out.lanes(self.value(part))]
        return convert(vector(lanes), t)

    def _logical(self, node: Node) -> Value:
        out, first = self.out, operators.truth(self.condition(node.left))
        if first.known is not None and first.type == BOOL:
            return first if bool(int(first)) == (node.op == "||") else operators.truth(self.condition(node.right))
        with out.aside() as lines:
            second = operators.truth(self.condition(node.right))
        if first.type != BOOL or not lines:
            out.line(*lines)
            return operators.binary(out, node.op[0], first, second)
        result = out.variable(BOOL, "holds", first)
        with out.block(f"if {'!' if node.op == '||' else ''}{result}"):
            out.line(*lines, f"{result} = {second.code};")
        return Value(BOOL, result)

    def _choice(self, node: Node) -> Operand:
        """An alternative that reads memory or calls a function is only evaluated if it is chosen."""
        out, condition = self.out, self.condition(node.cond)
        with out.aside() as if_true:
            a = self.operand(node.iftrue)
        with out.aside() as if_false:
            b = self.operand(node.iffalse)
        scalar = condition.number.lanes == 1
        if scalar and condition.known is not None:
            lines, x = (if_true, a) if condition.known[0] else (if_false, b)
            out.line(*lines)
            return convert(x, operators.joint_type(plain(a), plain(b), condition)) if isinstance(x, Value) else x
        t = operators.joint_type(plain(a), plain(b), condition)
        if not scalar or (isinstance(t, Number) and not if_true and not if_false):
            out.line(*if_true, *if_false)
            return operators.select(condition, plain(a), plain(b))
        result = Variable(t, out.variable(t, "chosen"))
        for head, lines, x in ((f"if {operators.truth(condition).code}", if_true, a), ("else", if_false, b)):
            with out.block(head):
                out.line(*lines)
                result.write(out, x)
        return result.read(out)


@lru_cache(1024)
def _literal(text: str, floating: bool) -> Value:
    if floating:
        text = text.removesuffix("f")
        return constant(FLOAT, float.fromhex(text) if text.startswith("0x") else float(text))
    n = int(text.removesuffix("u"), 0)
    return constant(UINT if text.endswith("u") or n >= 2**31 else INT, n)


def _address(place: Place) -> Pointer:
    if isinstance(place, Element):
        return place.pointer
    if not isinstance(place, Variable):
        raise UntranslatableError("only variables and elements have addresses")
    return Pointer(Storage(place.code, place.type, "function"), place.type, integer(0))
