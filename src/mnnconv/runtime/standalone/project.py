"""The files of a project: the templates filled in from a plan, its weights, and copies of its kernels."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from mnnconv.ir import I64
from mnnconv.kernels.calls import FALLIBLE
from mnnconv.runtime.feeds import overflow_message
from mnnconv.runtime.planning.compiler import index_error
from mnnconv.runtime.standalone import c_text, sources
from mnnconv.runtime.standalone.plan import Plan, Tensor
from mnnconv.runtime.standalone.target import FEATURES

Contents = Sequence[bytes | memoryview]

# A template is written for a model of this name, and has @KEY@ where a value goes.
_TEMPLATES = Path(__file__).parent / "templates"
_PLACEHOLDER = re.compile(r"mnn_model|MNN_MODEL|@([A-Z_]+)@")
_LONGEST_NUMBER = str(-(2**63))


class Project:
    def __init__(self, plan: Plan, name: str, version: str) -> None:
        """`name` is letters, digits and underscores. All that the library defines starts with `prefix`."""
        self.plan, self._name, self.prefix = plan, name, f"mnn_{name}"
        self._version = version
        self.header = f"include/{self.prefix}.h"
        self._sets = sources.kernel_sets(plan.kernels, plan.machine.half)
        #: What the processor must have. A plan with no integers needs no dot product, whatever its target.
        self.features = list(dict.fromkeys(each.feature for each in self._sets if each.feature))

    def files(self) -> dict[str, Contents]:
        values = {**self._facts(), **self._interface(), **self._commands(), **self._build()}
        places = {"CMakeLists.txt": "CMakeLists.txt", "README.md": "README.md", "model.h": self.header}
        places |= {name: f"src/{name}" for name in ("model.c", "plan.h", "run.c", "weights.c")}
        texts = {path: self._filled(template, values) for template, path in places.items()}
        texts |= {f"kernels/{path}": sources.read(path) for path in sources.files_of(self._sets)}
        files: dict[str, Contents] = {path: [text.encode()] for path, text in texts.items()}
        return files | {f"src/{self.prefix}.bin": self.plan.weights}

    def _filled(self, template: str, values: Mapping[str, object]) -> str:
        """In one pass, so that no value is searched for placeholders."""

        def replace(found: re.Match[str]) -> str:
            if found[1]:
                return str(values[found[1]])
            return self.prefix.upper() if found[0].isupper() else self.prefix

        return _PLACEHOLDER.sub(replace, (_TEMPLATES / template).read_text("utf-8"))

    def _facts(self) -> dict[str, object]:
        plan = self.plan
        needs = " and ".join(feature.title for feature in self.features)
        return {
            "VERSION": self._version,
            "ISA": plan.isa,
            "PROCESSOR": f"a processor with {needs}" if needs else "any 64-bit processor",
            "FEATURES": " | ".join(feature.constant for feature in self.features) or 0,
            "PRECISION": "half" if plan.machine.half else "float",
            "THREADS": plan.machine.threads,
            "WEIGHT_BYTES": plan.weight_size,
            "ARENA_BYTES": plan.arena_size,
        }

    def _interface(self) -> dict[str, object]:
        plan, macros, ports, labels, files = self.plan, [], [], [], []
        roles = [("input", *each) for each in enumerate(plan.inputs)]
        roles += [("output", *each) for each in enumerate(plan.outputs)]
        for (role, index, tensor), offset in zip(roles, plan.narrow_offsets, strict=True):
            macro = f"{self.prefix}_{role}_{index}".upper()
            macros += [
                f"/* {c_text.literal(tensor.name)}: {tensor.type} */",
                f"#define {macro}_ELEMENTS {tensor.elements}",
                f"#define {macro}_BYTES {tensor.bytes}",
            ]
            ports.append(self._port(role, tensor, offset))
            labels.append(f"{role} {tensor.name!r}: {tensor.type}, {tensor.bytes} bytes")
            files.append(f"{role}{index}.bin")
        messages = [overflow_message(x.name, _LONGEST_NUMBER).encode() for x in plan.inputs]
        return {
            "INPUTS": len(plan.inputs),
            "OUTPUTS": len(plan.outputs),
            "TENSOR_MACROS": "\n".join(macros),
            "PORTS": "\n".join(ports),
            "LABELS": "\n".join(f"  {c_text.literal(label)}," for label in labels),
            "TENSOR_LIST": "\n".join(f"    {label}" for label in labels),
            "FILES": " ".join(files),
            "MESSAGE_BYTES": 1 + max(map(len, messages), default=0),
        }

    def _port(self, role: str, tensor: Tensor, narrow_offset: int) -> str:
        """The initializer of a `port` of `model.c`."""
        name, dtype = c_text.literal(tensor.name), f"{self.prefix}_{tensor.dtype.name}".upper()
        shape = f"(const size_t[]){{{', '.join(map(str, tensor.shape))}}}" if tensor.shape else "NULL"
        fields = [f".tensor = {{{name}, {dtype}, {len(tensor.shape)}, {shape}, {tensor.elements}, {tensor.bytes}}}"]
        if tensor.dtype == I64:
            fields.append(f".narrow_offset = {narrow_offset}")
        if tensor.dtype == I64 and role == "input":
            before, _, after = overflow_message(tensor.name, _LONGEST_NUMBER).rpartition(_LONGEST_NUMBER)
            fields.append(f".overflow = {{{c_text.literal(before)}, {c_text.literal(after)}}}")
        return "  {" + ",\n   ".join(fields) + "},"

    def _commands(self) -> dict[str, object]:
        plan, lines, faults = self.plan, [], []
        for span in plan.spans:
            node = f"{c_text.literal(span.nodes[0].name)} {type(span.nodes[0].op).__name__}, " if span.nodes else ""
            lines.append(f"  /* {node}{span.description} */")
            for index in range(span.start, span.end):
                lines.append(c_text.words(plan.commands[index].tolist()))
                if plan.kernels[plan.commands[index][0]].name in FALLIBLE:
                    faults.append(f"    case {index}: return {c_text.literal(str(index_error(span.nodes[0])))};\n")
        symbols = [f"{self.prefix}_{kernel.kernel_set}_{kernel.name}_kernel" for kernel in plan.kernels]
        return {
            "COMMANDS": len(plan.commands),
            "KERNEL_DECLARATIONS": "\n".join(f"extern const declaration {symbol};" for symbol in symbols),
            "KERNELS": "".join(f"  &{symbol},\n" for symbol in symbols),
            "WORDS": "\n".join(lines),
            "FAULTS": "".join(faults),
        }

    def _build(self) -> dict[str, object]:
        lines, targets = [], {each.family: f"{self._name}_{each.name}" for each in self._sets}
        for each in self._sets:
            files = "".join(f"\n  kernels/{path}" for path in each.files)
            lines.append(f"mnn_add_kernels({targets[each.family]} {each.family} {each.isa}{files})")
        if halves := targets.get("half"):
            lines += [f"target_compile_definitions({t} PRIVATE HALF_SET={halves})" for t in (targets["float"], halves)]
        feature = FEATURES.get(self.plan.isa)
        return {
            "ARCHITECTURE": feature.architecture if feature else "",
            "ADD_KERNELS": "\n".join(lines),
            "KERNEL_TARGETS": " ".join(targets.values()),
            "ENGINE_FILES": " ".join(f"kernels/{path}" for path in sources.ENGINE),
            "ENGINE_FUNCTIONS": "".join(f"\n    {name}" for name in sources.engine_functions()),
        }
