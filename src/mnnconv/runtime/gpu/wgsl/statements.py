"""Translating statements. Each method that takes some says whether control can reach their end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from pycparser import c_ast
from pycparser.c_generator import CGenerator

from mnnconv.runtime.gpu.wgsl import builtins, parsing
from mnnconv.runtime.gpu.wgsl.expressions import Expressions
from mnnconv.runtime.gpu.wgsl.memory import Pointer, Storage, first_element
from mnnconv.runtime.gpu.wgsl.operators import convert, truth
from mnnconv.runtime.gpu.wgsl.parsing import Node
from mnnconv.runtime.gpu.wgsl.places import Counter, Element, MovingPointer, Operand, Variable
from mnnconv.runtime.gpu.wgsl.types import INT, VOID, Array, Struct, Type, UntranslatableError, leaf, leaves, size_of
from mnnconv.runtime.gpu.wgsl.values import Value, integer

_MOST_TURNS = 1024


class Statements(Expressions):
    def __init__(self, target: builtins.Target) -> None:
        super().__init__(target)
        self.declarations: list[str] = []  # those outside functions
        self.local_memory = 0  # in bytes
        self.result: Type = VOID  # of the present function
        self.changing: frozenset[str] = frozenset()  # its variables that are assigned to

    @contextmanager
    def _nested(self) -> Iterator[None]:
        self.scope = self.scope.new_child()
        yield
        self.scope = self.scope.parents

    def sequence(self, nodes: Sequence[Node]) -> bool:
        with self._nested():
            for before, node in zip([None, *nodes], nodes, strict=False):
                if not self._statement(node, unroll=isinstance(before, c_ast.Pragma)):
                    return False
        return True

    def _statement(self, node: Node, unroll: bool) -> bool:
        match type(node).__name__:
            case "Compound":
                return self.sequence(node.block_items or [])
            case "If":
                return self._if(node)
            case "Switch":
                return self._switch(node)
            case "For" if unroll and (turns := self._turns(node)) is not None:
                return all(self._turn(node, counter) for counter in turns)
            case "For":
                self._loop(node.init, node.cond, node.next, node.stmt)
            case "While":
                self._loop(None, node.cond, None, node.stmt)
            case "Break" | "Continue":
                self.out.line(f"{type(node).__name__.lower()};")
                return False
            case "Pragma" | "EmptyStatement":
                pass
            case _:
                try:
                    return self._simple(node)
                except UntranslatableError as error:
                    raise UntranslatableError(f"{error}, in `{CGenerator().visit(node)}`") from None
        return True

    def _simple(self, node: Node) -> bool:
        if isinstance(node, c_ast.Return):
            self.out.line(f"return {convert(self.value(node.expr), self.result).code};" if node.expr else "return;")
            return False
        if isinstance(node, c_ast.DeclList):
            for declaration in node.decls:
                self._declare(declaration)
        elif isinstance(node, c_ast.Decl):
            self._declare(node)
        else:
            self.effect(node)
        return True

    def _declare(self, node: Node) -> None:
        out, t = self.out, self.type_of(node.type)
        if parsing.LOCAL in node.quals and node.init is None:
            storage = Storage(out.fresh(node.name), t, "workgroup")
            self.declarations.append(f"var<workgroup> {storage.code}: {t};")
            self.local_memory += size_of(t)
            self.scope[node.name] = first_element(storage) if isinstance(t, Array) else Element(first_element(storage))
        elif isinstance(t, Array):
            values = self.elements(t, node.init) if node.init else []
            initial = Value(t, f"{t}({', '.join(x.code for x in values)})") if values else None
            self.scope[node.name] = first_element(Storage(out.variable(t, node.name, initial), t, "function"))
        elif node.init is None:
            self.scope[node.name] = Variable(t, out.variable(t, node.name))
        else:
            x = self._initial(t, node.init)
            self.bind(node, x if self._changes(node) else self.fixed(x, node.name))

    def _initial(self, t: Type, node: Node) -> Operand:
        if not (isinstance(t, Struct) and isinstance(node, c_ast.InitList)):
            return self.coerced(self.operand(node), t)
        members = (convert(self.value(x), member) for x, (_, member) in zip(node.exprs, t.members, strict=True))
        return Value(t, f"{t}({', '.join(x.code for x in members)})")

    def elements(self, t: Array, initial: Node) -> list[Value]:
        """Those of a flat list, and zeros after them."""
        values = [convert(self.value(x), leaf(t)) for x in initial.exprs]
        return values + [convert(integer(0), leaf(t))] * (leaves(t) - len(values))

    def _changes(self, declaration: Node) -> bool:
        return declaration.name in self.changing and "const" not in getattr(declaration.type, "quals", ())

    def bind(self, declaration: Node, x: Operand) -> None:
        """Give a variable or a parameter its first value."""
        out, name = self.out, declaration.name
        if not self._changes(declaration):
            self.scope[name] = x
        elif isinstance(x, Pointer):
            self.scope[name] = MovingPointer(replace(x, position=Value(INT, out.variable(INT, name, x.position))))
        else:
            self.scope[name] = Variable(x.type, out.variable(x.type, name, x))

    def _if(self, node: Node) -> bool:
        condition, otherwise = truth(self.condition(node.cond)), [node.iffalse] if node.iffalse else []
        if condition.known is not None:
            return self.sequence([node.iftrue] if int(condition) else otherwise)
        with self.out.block(f"if {condition.code}"):
            first = self.sequence([node.iftrue])
        if not otherwise:
            return True
        with self.out.block("else"):
            return self.sequence(otherwise) or first

    def _switch(self, node: Node) -> bool:
        """WGSL's cases do not fall through, so each gets the statements of those after it as well."""
        out, selector, cases = self.out, convert(self.value(node.cond), INT), node.stmt.block_items
        labels = [int(self.value(case.expr)) if isinstance(case, c_ast.Case) else None for case in cases]
        bodies: dict[int | None, list[Node]] = {None: []}
        bodies |= {label: [x for case in cases[i:] for x in case.stmts] for i, label in enumerate(labels)}
        if selector.known is not None:
            bodies = {None: bodies.get(int(selector), bodies[None])}
            if not any(map(parsing.jumps, bodies[None])):
                return self.sequence(bodies[None])
        with out.block(f"switch {selector.code}"):
            for label, body in bodies.items():
                with out.block("default" if label is None else f"case {label}"):
                    self.sequence(body)
        return True

    def _loop(self, start: Node, condition: Node, step: Node, body: Node) -> None:
        out = self.out
        with self._nested():
            if start:
                self._simple(start)
            with out.block("loop"):
                if condition:
                    out.line(f"if !{truth(self.condition(condition)).code} {{ break; }}")
                self.sequence([body])
                if step:
                    with out.block("continuing"):
                        self.effect(step)

    def _turns(self, loop: Node) -> list[Value] | None:
        """The values of a loop's counter, if they are constants and the body leaves the loop's course alone."""
        if not (isinstance(loop.init, c_ast.DeclList) and len(loop.init.decls) == 1 and loop.cond and loop.next):
            return None
        (declaration,) = loop.init.decls
        own_step = parsing.assigned(loop.next) == {declaration.name}
        if not own_step or declaration.name in parsing.assigned(loop.stmt) or parsing.jumps(loop.stmt):
            return None
        turns: list[Value] = []
        with self._nested(), self.out.aside():
            counter = Counter(convert(self.value(declaration.init), self.type_of(declaration.type)))
            self.scope[declaration.name] = counter
            while len(turns) <= _MOST_TURNS and (going := self.condition(loop.cond)).known is not None:
                if not int(going):
                    return turns
                if counter.value.known is None:
                    break
                turns.append(counter.value)
                self.effect(loop.next)
        return None

    def _turn(self, loop: Node, counter: Value) -> bool:
        with self._nested():
            self.scope[loop.init.decls[0].name] = counter
            return self.sequence([loop.stmt])
