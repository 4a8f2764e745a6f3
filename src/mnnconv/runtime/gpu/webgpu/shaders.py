"""The shader for a launch: a kernel in WGSL, with some of its arguments compiled in.

Those are the enumerations, and the tensors and vectors that are left out. WGSL cannot keep a function out of line, so
the code for every activation would otherwise be repeated for each element of a tile. A short kernel also waits for
its instructions to be fetched, so code that is merely skipped costs time.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from functools import cache, lru_cache
from importlib import resources
from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.runtime.gpu import sources, wgsl
from mnnconv.runtime.gpu.cache import Cache, digest
from mnnconv.runtime.gpu.device import Device
from mnnconv.runtime.gpu.driver import Variant
from mnnconv.runtime.gpu.wgsl.builtins import Target
from mnnconv.runtime.gpu.wgsl.module import Binding, Shader, library, translate
from mnnconv.runtime.gpu.wgsl.types import UntranslatableError

Fixed = tuple[tuple[str, tuple[int, ...]], ...]


def assemble(
    variant: Variant,
    kernel: str,
    group: int,
    aliased: frozenset[str],
    device: Device,
    arguments: Mapping[str, Any],
    stored: Cache | None = None,
) -> Shader:
    """`aliased` has the pointers that share a buffer with a written one, and `arguments` are a launch's."""
    fixed: dict[str, tuple[int, ...]] = {}
    for name, kind in sources.parameters(variant.file, kernel).items():
        value = arguments.get(name)
        if isinstance(value, str):
            fixed[name] = (sources.constants(variant.file)[value],)
        elif name == "formats" or (kind not in ("int", "float") and not value):
            fixed[name] = tuple(value or ())
    target = Target(group, device.half_arithmetic, variant.file in sources.EXACT, device.cuts_loops)
    return _shader(variant, kernel, target, tuple(fixed.items()), tuple(sorted(aliased)), stored)


@lru_cache(2048)
def _shader(
    variant: Variant, kernel: str, target: Target, fixed: Fixed, aliased: tuple[str, ...], stored: Cache | None
) -> Shader:
    source = sources.macros(variant) + sources.text(variant.file)
    entry = f"{variant.file}-{digest(_version(), source, repr((kernel, target, fixed, aliased)))}.json"
    if stored and (content := stored.read(entry)):
        code, bindings, *layout = json.loads(content)
        return Shader(code, tuple(Binding(*binding) for binding in bindings), *layout)
    try:
        shader = translate(source, kernel, target, dict(fixed), aliased)
    except UntranslatableError as error:
        raise UnsupportedError(f"{variant.file}.cl does not translate to WGSL: {error}") from None
    if stored:
        stored.write(entry, json.dumps(dataclasses.astuple(shader)).encode())
    return shader


@cache
def _version() -> str:
    """A digest of the translator and its library."""
    modules = (file for file in resources.files(wgsl).iterdir() if file.is_file())
    return digest(library(), *sorted(digest(file.read_text("utf-8")) for file in modules))
