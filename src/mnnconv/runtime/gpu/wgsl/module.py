"""Translating a kernel, with the functions that it calls, to a shader."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import resources
from typing import NamedTuple

from pycparser import c_ast

from mnnconv.runtime.gpu.wgsl import builtins, parsing, places
from mnnconv.runtime.gpu.wgsl.builtins import Target
from mnnconv.runtime.gpu.wgsl.memory import Buffer, Pointer, Storage, first_element
from mnnconv.runtime.gpu.wgsl.parsing import Node
from mnnconv.runtime.gpu.wgsl.places import Operand
from mnnconv.runtime.gpu.wgsl.statements import Statements
from mnnconv.runtime.gpu.wgsl.types import INT, UINT, VOID, Array, Number, PointerTo, Struct, Type, number
from mnnconv.runtime.gpu.wgsl.values import Value, constant, integer

#: The binding in which a shader reports that the device has cut its loops short.
CUT_SHORT = "cut_short"

# A device takes 65,535 groups on an axis. Beyond that, the lowest `fold` bits of the first axis move to the third.
# The mask shows a compiler that the item's index is small, which makes its signed divisions cheaper.
_ENTRY_POINT = """
var<private> group_id: vec3<u32>;
var<private> local_id: u32;

@compute @workgroup_size({group})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) index: u32) {{
  group_id = vec3((id.x << block.fold) | (id.z & ((1u << block.fold) - 1u)), id.y, id.z >> block.fold);
  if group_id.x >= u32(block.groups) {{ return; }}
  local_id = index & {mask}u;
  work();{check}
}}"""
# llvmpipe gives an item 65,535 turns for all its loops together. Once they are spent, each loop turns only once.
_LOOP_CHECK = """
  var turns = 0u;
  while turns < 4u + (block.fold >> 31u) {{ turns++; }}
  if turns < 4u {{ {flag} = 1u; }}"""


class Binding(NamedTuple):
    """A storage buffer: that of the pointer parameter `name`."""

    name: str
    writable: bool


@dataclass(frozen=True)
class Shader:
    """Binding 0 is a uniform block of `size` bytes, in which each number lies at its offset. `bindings` follow it."""

    source: str
    bindings: tuple[Binding, ...]
    offsets: Mapping[str, int] = field(compare=False)
    size: int
    local_memory: int


def translate(
    source: str, kernel: str, target: Target, fixed: Mapping[str, Sequence[int]], aliased: Collection[str]
) -> Shader:
    """The parameters in `fixed` are compiled in, where a pointer is null and a short vector ends in zeros.

    The pointers in `aliased` may share their buffer with one that the kernel writes.
    """
    module = _Module(target, parsing.parse(source))
    module.entry_point(kernel, fixed)
    return module.shader(aliased)


@cache
def library() -> str:
    files = sorted((resources.files("mnnconv.kernels") / "wgsl").iterdir(), key=lambda file: file.name)
    return "\n".join(file.read_text("utf-8") for file in files)


class _Module(Statements):
    def __init__(self, target: Target, declarations: Sequence[Node]) -> None:
        super().__init__(target)
        self._definitions: dict[str, Node] = {}
        self._instances: dict[Hashable, str] = {}
        self._buffers: list[Buffer] = []
        self._numbers: dict[str, Number] = {}
        self._globals = self.scope.maps[0]
        for node in declarations:
            self._outside_functions(node)

    def _outside_functions(self, node: Node) -> None:
        if isinstance(node, c_ast.FuncDef):
            self._definitions[node.decl.name] = node
        elif isinstance(node, c_ast.Typedef) and isinstance(node.type.type, c_ast.Struct):
            self.types[node.name] = self._struct(node)
        elif isinstance(node, c_ast.Decl) and isinstance(node.type, c_ast.Enum):
            count = 0
            for member in node.type.values.enumerators:
                count = int(self.value(member.value)) if member.value else count
                self.scope[member.name], count = integer(count), count + 1
        elif isinstance(node, c_ast.Decl) and isinstance(t := self.type_of(node.type), Array):
            storage = Storage(self.out.fresh(node.name), t, "private", tuple(self.elements(t, node.init)))
            self.declarations.append(f"var<private> {storage.code} = {t}({', '.join(x.code for x in storage.known)});")
            self.scope[node.name] = first_element(storage)

    def _struct(self, node: Node) -> Struct:
        t = Struct(self.out.fresh(node.name), tuple((x.name, self.type_of(x.type)) for x in node.type.type.decls))
        members = ", ".join(f"{places.field(name)}: {member}" for name, member in t.members)
        self.declarations.append(f"struct {t} {{ {members} }}")
        return t

    def _parameters(self, definition: Node) -> Iterator[tuple[Node, Type]]:
        for node in definition.decl.type.args or ():
            if (t := self.type_of(node.type)) != VOID:
                yield node, PointerTo(t.element) if isinstance(t, Array) else t

    @contextmanager
    def _function(self, head: str, definition: Node) -> Iterator[None]:
        """Writes a function, whose parameters the caller binds."""
        outer = self.scope, self.result, self.changing
        self.scope, self.changing = ChainMap({}, self._globals), parsing.assigned(definition)
        self.result = self.type_of(definition.decl.type.type)
        with self.out.aside() as lines, self.out.block(head if self.result == VOID else f"{head} -> {self.result}"):
            yield
            self.sequence([definition.body])
        self.declarations += lines
        self.scope, self.result, self.changing = outer

    def call(self, name: str, arguments: list[Operand]) -> Value:
        """A function is translated anew for each set of constants and memories that it is given."""
        if name not in self._definitions:
            return builtins.call(self.out, self.target, name, arguments)
        definition = self._definitions[name]
        parameters = list(self._parameters(definition))
        arguments = [self.coerced(x, t) for x, (_, t) in zip(arguments, parameters, strict=True)]
        key = (name, *map(_compiled_in, arguments))
        if key not in self._instances:
            self._instances[key], heads = self.out.fresh(name), list[str]()
            formals = [self._formal(x, node.name, heads) for x, (node, _) in zip(arguments, parameters, strict=True)]
            with self._function(f"fn {self._instances[key]}({', '.join(heads)})", definition):
                for (node, _), formal in zip(parameters, formals, strict=True):
                    self.bind(node, formal)
        code = f"{self._instances[key]}({', '.join(code for x in arguments for code in _passed(x))})"
        if (result := self.type_of(definition.decl.type.type)) != VOID:
            return self.out.let(Value(result, code))
        self.out.line(f"{code};")
        return builtins.NOTHING

    def _formal(self, x: Operand, name: str, heads: list[str]) -> Operand:
        """An argument as the function sees it. What has to be passed for it is added to `heads`."""
        if isinstance(x, Value):
            if x.known is None:
                x = Value(x.type, self.out.fresh(name))
                heads.append(f"{x.code}: {x.type}")
            return x
        if storage := _on_stack(x):
            address = self.out.fresh(name)
            heads.append(f"{address}: ptr<function, {storage.type}>")
            x = replace(x, memory=replace(storage, code=f"(*{address})"))
        return replace(x, position=places.plain(self._formal(x.position, name, heads)))

    def entry_point(self, kernel: str, fixed: Mapping[str, Sequence[int]]) -> None:
        definition, group, check = self._definitions[kernel], self.target.group, ""
        with self._function("fn work()", definition):
            for node, t in self._parameters(definition):
                self.bind(node, self._argument(node.name, t, fixed.get(node.name)))
        if self.target.cuts_loops:
            self._buffers.append(report := Buffer(CUT_SHORT, written=True))
            check = _LOOP_CHECK.format(flag=report.element(UINT, integer(0)))
        mask = (1 << (group - 1).bit_length()) - 1
        self.declarations.append(_ENTRY_POINT.format(group=group, mask=mask, check=check))

    def _argument(self, name: str, t: Type, fixed: Sequence[int] | None) -> Operand:
        if isinstance(t, PointerTo):
            self._buffers.append(buffer := Buffer(name))
            return Pointer(buffer if fixed is None else None, t.target, integer(0))
        t = number(t)
        if fixed is not None:
            return constant(t, [*fixed, *[0] * (t.lanes - len(fixed))])
        self._numbers[name] = t
        return Value(t, f"block.{places.field(name)}")

    def shader(self, aliased: Collection[str]) -> Shader:
        """The block's widest members come first, so that it has no gaps."""
        numbers = sorted(self._numbers.items(), key=lambda item: -item[1].size)
        members, offsets, size = [], {}, 0
        for name, t in [*numbers, ("groups", INT), ("fold", UINT)]:
            members.append(f"{places.field(name) if name in self._numbers else name}: {t}")
            offsets[name], size = size, size + t.size
        lines = [f"struct Block {{ {', '.join(members)} }}", "@group(0) @binding(0) var<uniform> block: Block;"]
        bindings = []
        for buffer in self._buffers:
            writable = buffer.written or buffer.name in aliased
            for element, variable in buffer.bindings.items():
                bindings.append(Binding(buffer.name, writable))
                space = "storage, read_write" if writable else "storage"
                lines.append(f"@group(0) @binding({len(bindings)}) var<{space}> {variable}: array<{element}>;")
        lines += [*self.declarations, library()]
        features = ["enable f16;"] if self.target.half_arithmetic else []
        return Shader("\n".join(features + lines), tuple(bindings), offsets, -(-size // 16) * 16, self.local_memory)


def _on_stack(x: Pointer) -> Storage | None:
    """A pointer's memory, if that is a variable of a function."""
    return x.memory if isinstance(x.memory, Storage) and x.memory.space == "function" else None


def _compiled_in(x: Operand) -> Hashable:
    if isinstance(x, Value):
        return None if x.known is None else x.code
    storage = _on_stack(x)
    return storage.type if storage else x.memory, _compiled_in(x.position)


def _passed(x: Operand) -> list[str]:
    if isinstance(x, Value):
        return [x.code] if x.known is None else []
    storage = _on_stack(x)
    return ([f"&{storage.code}"] if storage else []) + _passed(x.position)
