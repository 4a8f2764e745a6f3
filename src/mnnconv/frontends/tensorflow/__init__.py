"""TensorFlow models: frozen graphs, which are read without TensorFlow, and SavedModels and Keras files."""

from __future__ import annotations

import logging
from pathlib import Path

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.frontends.outline import Outline, Step
from mnnconv.frontends.selection import Selection, chosen_signature
from mnnconv.frontends.tensorflow import graphdef, ops, saved
from mnnconv.frontends.tensorflow.frames import structured
from mnnconv.frontends.tensorflow.nodes import PASS_THROUGH, PLACEHOLDERS, Function, Ref
from mnnconv.frontends.tensorflow.reachability import plan
from mnnconv.frontends.tensorflow.scope import Scope, check
from mnnconv.frontends.tensorflow.signature import Signature
from mnnconv.frontends.tensorflow.table import plain
from mnnconv.ir import Const, Graph, Value

__all__ = ["files_read", "load", "outline", "supported_ops"]

log = logging.getLogger(__name__)


def load(path: Path, selection: Selection) -> Graph:
    signature = Signature(_read(path, selection), selection)
    try:
        graph = _translate(signature)
    except RecursionError:
        raise UnsupportedError("functions that call themselves, or are nested too deeply") from None
    except InvalidModelError:
        signature.refuse_doubtful_scalars()
        raise
    if all(x.name in signature.doubtful_scalars for x in graph.inputs):
        signature.refuse_doubtful_scalars()
    for name in signature.doubtful_scalars:
        log.warning("input %r is taken for a scalar; if it is not, give its shape with --inputShape", name)
    return graph


def outline(path: Path, selection: Selection) -> Outline:
    """A loop or a conditional of TF 1 is one step."""
    signature = Signature(_read(path, selection), selection)
    names = {ref: name for name, ref in signature.outputs.items()} | signature.inputs
    function = structured(Function(signature.model.nodes, list(signature.inputs), list(signature.outputs.values())))
    steps = []
    for step in plan(function, range(len(function.results))):
        reads = [step.node.inputs[position] for position in sorted(step.reads)]
        makes = [Ref(step.node.name, output) for output in sorted(step.wanted)]
        steps.append(Step([step.node.name], *([names.get(ref, str(ref)) for ref in refs] for refs in (reads, makes))))
    shapes = {
        signature.inputs[ref]: x.shape if isinstance(x, Value) else None for ref, x in signature.arguments().items()
    }
    return Outline(shapes, list(signature.outputs), steps)


def _read(path: Path, selection: Selection) -> graphdef.Model:
    if saved.needs_tensorflow(path):
        return saved.read(path, selection.signature)
    if selection.signature is not None:
        chosen_signature(selection.signature, ())
    return graphdef.read(path)


def files_read(path: Path, selection: Selection) -> list[Path]:
    """A SavedModel is its whole folder, whether that or its `saved_model.pb` is named."""
    return [path.parent if path.is_file() and saved.is_saved_model_file(path) else path]


def supported_ops() -> list[str]:
    structure = {"Merge", "Exit", "NoOp", "Assert"}
    return sorted({*(name for table in ops.TABLES for name in table.names()), *PASS_THROUGH, *PLACEHOLDERS, *structure})


def _translate(signature: Signature) -> Graph:
    model, arguments, outputs = signature.model, signature.arguments(), signature.outputs
    function = structured(Function(model.nodes, list(arguments), list(outputs.values())))
    scope = Scope(names_values=True, reserved={*model.inputs, *model.outputs})
    results = scope.call(function, list(arguments.values()), range(len(outputs)))
    check(results.values())
    inputs = [x for x in arguments.values() if isinstance(x, Value) and not isinstance(x, Const)]
    return Graph(inputs, dict(zip(outputs, map(plain, results.values()), strict=True)))
