"""Names that a user knows: those of `forward`'s arguments and results, and the paths of modules."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

#: A module as it was called once: a key for that call, and the module's path.
Call = tuple[str, str]


class Names:
    """Hands out each name once, and numbers the repeats."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def __contains__(self, name: str) -> bool:
        return name in self._counts

    def take(self, wanted: str) -> str:
        name = wanted
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._counts[name] = 0
        return name


def input_names(signature: Mapping[str, Any], tuples: Mapping[str, Any]) -> list[str]:
    """One for each leaf of the arguments: `batch_image` for `batch["image"]`, and `past_0` for `past[0]`."""
    positional, keywords = json.loads(signature["in_spec"])[1]["children_spec"]
    declared = signature.get("forward_arg_names") or []
    names = []
    for position, child in enumerate(positional["children_spec"]):
        argument = declared[position] if position < len(declared) else f"input_{position}"
        names += [_joined([argument, *path]) for path in _paths(child, tuples)]
    return names + [_joined(path) for path in _paths(keywords, tuples)]


def output_names(signature: Mapping[str, Any], tuples: Mapping[str, Any]) -> list[str]:
    """A key or a field gives its name. Other results are `output`, or `output_0`, `output_1` and so on."""
    paths = _paths(json.loads(signature["out_spec"])[1], tuples)
    return [_joined(path if path and isinstance(path[0], str) else ["output", *path]) for path in paths]


def _joined(path: Sequence[object]) -> str:
    return "_".join(map(str, path)) or "_"


def _paths(tree: Mapping[str, Any], tuples: Mapping[str, Any]) -> Iterator[list[object]]:
    """The keys that lead to each leaf of a serialised pytree."""
    if tree["type"] is None:
        yield []
        return
    for key, child in zip(_keys(tree, tuples), tree["children_spec"], strict=True):
        yield from ([key, *path] for path in _paths(child, tuples))


def _keys(tree: Mapping[str, Any], tuples: Mapping[str, Any]) -> Sequence[object]:
    count, context = len(tree["children_spec"]), tree["context"]
    if isinstance(context, str) and context in tuples:
        context = tuples[context]["field_names"]
    elif isinstance(context, str) and context.startswith("["):
        context = json.loads(context)
    elif isinstance(context, dict):
        context = context.get("dict_context")
    return keys_in(context, count) or range(count)


def keys_in(context: Any, count: int) -> Sequence[str | int]:
    """A container's context lists its keys, and a dataclass's opens with that list. Others have none."""
    if isinstance(context, list | tuple) and context and isinstance(context[0], list):
        context = context[0]
    listed = isinstance(context, list | tuple) and len(context) == count
    return context if listed and all(isinstance(key, str | int) for key in context) else ()


def calls_of(node: Mapping[str, Any]) -> list[Call]:
    """The modules that a serialised node ran in, outermost first, without the model itself."""
    entries = (entry.split(",") for entry in node["metadata"].get("nn_module_stack", "").split(";"))
    return [
        (key, path) for key, path, *_ in (e for e in entries if len(e) > 1) if path and not path.startswith("_empty")
    ]
