"""From the JSON of an archive to a `Program`, in which every value has a name of its own."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.files import PathLike
from mnnconv.frontends.pytorch import arguments
from mnnconv.frontends.pytorch.archive import Archive, opened
from mnnconv.frontends.pytorch.names import Call, Names, calls_of, input_names, output_names
from mnnconv.frontends.pytorch.program import MALFORMED, Body, Meta, Node, Program, Ref, names_in

SCHEMA = 8

_WEIGHTS = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}
_UPDATES = {"buffer_mutation": "buffer_name", "parameter_mutation": "parameter_name"}
# These run a graph with gradients off, or in half precision. Neither applies here, so it joins the outer graph.
_WRAPPERS = ("higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast")

Json = Mapping[str, Any]
#: What each name of a serialised graph stands for: a `Ref`, or a number that was fixed at export.
Scope = dict[str, Any]


def read(path: PathLike) -> Program:
    with opened(path) as archive:
        try:
            return _program(archive)
        except (*MALFORMED, RuntimeError) as error:
            raise InvalidModelError(f"{path} is not a valid exported program: {error!r}") from None


def _program(archive: Archive) -> Program:
    document = archive.program()
    if (schema := document["schema_version"]["major"]) != SCHEMA:
        raise UnsupportedError(
            f"{archive.path} was saved by PyTorch {document.get('torch_version')} in schema {schema}, and only schema "
            f"{SCHEMA} is read; export it with a release from 2.9 to 2.14"
        )
    module = document["graph_module"]
    graph, signature = module["graph"], module["module_call_graph"][0]["signature"]
    tuples = module.get("treespec_namedtuple_fields", {})
    reader, scope = _Reader(Names()), Scope()
    inputs = _inputs(module, input_names(signature, tuples), reader, scope)
    outputs = [
        reader.names.take(f"output_{name}" if name in reader.names else name)
        for name in output_names(signature, tuples)
    ]
    weights, stored = _weights(module, archive, reader, scope)
    body = reader.body(graph, inputs, scope)
    results, updates = [], {}
    for spec, result in zip(module["signature"]["output_specs"], body.outputs, strict=True):
        kind, entry = arguments.only(spec)
        if kind == "user_output":
            results.append(result)
        elif kind == "user_input_mutation":
            updates[scope[entry["user_input_name"]].name] = result.name
        elif kind in _UPDATES:
            updates[stored[entry[_UPDATES[kind]]]] = result.name
        else:
            raise UnsupportedError(f"a program with an output of the kind {kind!r}; export the forward pass alone")
    return Program(
        body,
        {name: y for name, y in zip(outputs, results, strict=True) if isinstance(y, Ref | int | float)},
        weights,
        updates,
        reader.module_results(body),
        {name: (bounds["min_val"], bounds["max_val"]) for name, bounds in document["range_constraints"].items()},
        document.get("guards_code", ()),
        {x.name: local for local, x in reversed(scope.items()) if isinstance(x, Ref)},
    )


def _inputs(module: Json, names: Sequence[str], reader: _Reader, scope: Scope) -> list[str]:
    """An argument that is no tensor was fixed at export, unless it is a dynamic integer."""
    specs = [arguments.only(spec) for spec in module["signature"]["input_specs"]]
    leaves = [(kind, entry) for kind, entry in specs if kind in ("user_input", "constant_input")]
    inputs = []
    for name, (kind, entry) in zip(names, leaves, strict=True):
        if kind == "user_input" and (local := arguments.names_of(entry["arg"])):
            inputs.append(reader.define(module["graph"], local[0], name, scope))
    return inputs


def _weights(module: Json, archive: Archive, reader: _Reader, scope: Scope) -> tuple[dict[str, np.ndarray], Scope]:
    """The arrays by their names here, and those names by the model's own."""
    payloads, weights, names = archive.payloads(), {}, {}
    for kind, entry in map(arguments.only, module["signature"]["input_specs"]):
        if kind in _WEIGHTS:
            stored = entry[_WEIGHTS[kind]]
            payload = payloads[stored]
            if payload["use_pickle"]:
                raise UnsupportedError(
                    f"the weight {stored!r} is a pickle, and no pickle is read; PyTorch saves a tensor subclass that "
                    "way, so export the model with plain tensors"
                )
            name = names[stored] = reader.define(module["graph"], entry["arg"]["name"], stored, scope)
            weights[name] = archive.tensor(stored, payload["record"], arguments.tensor_meta(payload["tensor_meta"]))
        elif kind not in ("user_input", "constant_input"):
            raise UnsupportedError(f"a program that takes a {kind!r}, such as a script object, which is not read")
    return weights, names


class _Reader:
    """Reads one graph. A layer is named by its module's path, and by its op too if the module has several."""

    def __init__(self, names: Names, outer: Sequence[Call] = ()) -> None:
        self.names, self._outer = names, outer
        self._metas: dict[str, Meta] = {}
        self._calls: dict[Node, Sequence[Call]] = {}

    def define(self, graph: Json, local: str, wanted: str, scope: Scope) -> str:
        name = self.names.take(wanted)
        scope[local], self._metas[name] = Ref(name), arguments.meta_of(graph, local)
        return name

    def body(self, graph: Json, inputs: Sequence[str], scope: Scope) -> Body:
        nodes = tuple(self._nodes(graph, scope))
        outputs = tuple(self._argument(y, scope, ()) for y in graph["outputs"])
        return Body(tuple(inputs), nodes, outputs, self._metas)

    def _nodes(self, graph: Json, scope: Scope) -> Iterator[Node]:
        stacks = [calls_of(node) or self._outer for node in graph["nodes"]]
        sizes = Counter(
            call for node, calls in zip(graph["nodes"], stacks, strict=True) if _gives_tensor(node) for call in calls
        )
        for node, calls in zip(graph["nodes"], stacks, strict=True):
            op, overload = _op_of(node["target"])
            if op in _WRAPPERS:
                yield from self._inlined(node, scope)
                continue
            label = op.rpartition(".")[2].strip("_")
            if calls:
                alone = sizes[calls[-1]] == 1 and _gives_tensor(node) and not self._outer
                label = calls[-1][1] if alone else f"{calls[-1][1]}/{label}"
            given = [(entry["name"], self._argument(entry["arg"], scope, calls)) for entry in node["inputs"]]
            count = 1 if overload else sum(not key or not op.startswith("higher_order.") for key, _ in given)
            results = [local for y in node["outputs"] for local in arguments.names_of(y) or [""]]
            if len(results) > 1 or not any(results):
                name = self.names.take(label)
                outputs = [self.define(graph, y, f"{name}:{i}", scope) if y else "" for i, y in enumerate(results)]
            else:
                name = self.define(graph, results[0], label, scope)
                outputs = [name]
            made = Node(name, op, overload, tuple(x for _, x in given[:count]), dict(given[count:]), tuple(outputs))
            self._calls[made] = calls
            yield made

    def _inlined(self, node: Json, scope: Scope) -> Iterator[Node]:
        given = [entry["arg"] for entry in node["inputs"]]
        position = next(i for i, argument in enumerate(given) if "as_graph" in argument)
        graph, inner = given[position]["as_graph"]["graph"], Scope()
        for formal, actual in zip(graph["inputs"], given[position + 1 :], strict=True):
            inner |= dict.fromkeys(arguments.names_of(formal), self._argument(actual, scope, ()))
        yield from self._nodes(graph, inner)
        results = [local for y in node["outputs"] for local in arguments.names_of(y) or [""]]
        scope |= zip(results, (self._argument(y, inner, ()) for y in graph["outputs"]), strict=False)

    def _argument(self, argument: Json, scope: Scope, calls: Sequence[Call]) -> Any:
        if "as_graph" not in argument:
            return arguments.decoded(argument, scope)
        graph, reader, inner = argument["as_graph"]["graph"], _Reader(self.names, calls), Scope()
        formals = [arguments.names_of(x) for x in graph["inputs"]]
        inputs = [reader.define(graph, local[0], "operand", inner) if local else "" for local in formals]
        return reader.body(graph, inputs, inner)

    def module_results(self, body: Body) -> dict[str, str]:
        """For each module, the one tensor that is computed in it and read outside, if there is just one."""
        homes = {y: self._calls[node] for node in body.nodes for y in node.outputs if y and _is_tensor(body, y)}
        leaving: dict[str, set[str]] = defaultdict(set)
        readers = [(node.reads, self._calls[node]) for node in body.nodes]
        for reads, calls in (*readers, (list(names_in(body.outputs)), ())):
            for name in reads:
                for _, path in set(homes.get(name, ())) - set(calls):
                    leaving[path].add(name)
        return {path: name for path, (name, *others) in leaving.items() if not others}


def _op_of(target: str) -> tuple[str, str]:
    """("aten.add", "Tensor") for "torch.ops.aten.add.Tensor". An op without a schema has no overload."""
    name = target.removeprefix("torch.ops.")
    if name == target or name.startswith("higher_order."):
        return name, ""
    op, _, overload = name.rpartition(".")
    return op, overload


def _gives_tensor(node: Json) -> bool:
    return any(kind.startswith("as_tensor") for y in node["outputs"] for kind in y)


def _is_tensor(body: Body, name: str) -> bool:
    return body.metas[name].number is None
