"""The flags that get a refused model through: fixed sizes, or a cut. Each is tried before it is offered."""

from __future__ import annotations

import importlib
import itertools
import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from mnnconv import loader
from mnnconv.errors import MnnconvError, Problem, UnsupportedError
from mnnconv.frontends.formats import FORMATS
from mnnconv.frontends.outline import Ends, Outline
from mnnconv.frontends.selection import Selection
from mnnconv.pipeline import stages
from mnnconv.pipeline.stages import ConversionSettings
from mnnconv.system import quote

log = logging.getLogger(__name__)

_MOST_GUESSES, _MOST_CUTS, _MOST_NAMES = 32, 2, 12
_LEAST_SHARE = 0.1


@contextmanager
def offered(source: Path, framework: str, settings: ConversionSettings) -> Iterator[None]:
    """Adds them to an `UnsupportedError` from reading or writing the model."""
    try:
        yield
    except UnsupportedError as error:
        package = FORMATS[framework].package
        if package and (describe := getattr(importlib.import_module(package), "outline", None)):
            log.info("Looking for sizes or a cut with which the model converts")
            with suppress(MnnconvError), loader.without_notices("mnnconv"):
                outline = describe(source, settings.selection)
                error.remedies = tuple(_Search(source, framework, settings, outline, error.problems).remedies())
        raise


class _Search:
    def __init__(
        self, source: Path, framework: str, settings: ConversionSettings, outline: Outline, problems: Sequence[Problem]
    ) -> None:
        self._source, self._framework, self._settings = source, framework, settings
        self._outline, self._refused = outline, {problem.node for problem in problems}
        self._reasons = {problem.reason for problem in problems}

    def remedies(self) -> Iterator[str]:
        if shapes := self._fixed_shapes():
            yield f"it converts with fixed sizes, such as {_shape_flags(shapes)}"
            return
        cuts = (ends for ends in self._outline.cuts(self._refused) if ends.share >= _LEAST_SHARE)
        yield from itertools.islice(filter(None, map(self._cut, cuts)), _MOST_CUTS)

    def _convert(self, selection: Selection) -> None:
        settings = replace(self._settings, selection=selection)
        model = stages.optimize(stages.load(self._source, self._framework, settings), settings, keep_float16=True)
        with tempfile.TemporaryDirectory(prefix="mnnconv-") as folder:
            stages.write(model, Path(folder) / "trial.mnn", settings)

    def _fixed_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Usual sizes for the inputs that have open ones; none if sizes make no difference to a refusal."""
        from mnnconv.data.synthetic import candidates

        selection = self._settings.selection
        declared = {name: selection.shape_of(name, shape) for name, shape in self._outline.inputs.items()}
        partial = {name: shape for name, shape in declared.items() if shape and None in shape}
        guesses = dict.fromkeys(candidates(list(partial.values()))) if partial else {}
        for guess in itertools.islice(guesses, _MOST_GUESSES):
            shapes = dict(zip(partial, guess, strict=True))
            try:
                self._convert(replace(selection, shapes={**selection.shapes, **shapes}))
            except UnsupportedError as error:
                if self._reasons & {problem.reason for problem in error.problems}:
                    break
            except MnnconvError:  # these sizes do not fit it
                continue
            else:
                return shapes
        return {}

    def _cut(self, ends: Ends) -> str:
        """Empty if that part does not convert either."""
        selection = self._settings.selection
        inputs = (*selection.inputs, *ends.inputs)
        outputs = () if list(ends.outputs) == list(self._outline.outputs) else ends.outputs
        if len(inputs) + len(outputs) > _MOST_NAMES:
            return ""
        pairs = ("--inputName", ends.inputs and inputs), ("--outputName", outputs)
        flags = " ".join(f"{flag} {quote(','.join(names))}" for flag, names in pairs if names)
        try:
            self._convert(replace(selection, inputs=inputs, outputs=outputs or selection.outputs))
        except UnsupportedError as error:
            # A new input gets its shape from the nodes before it, and those are the ones that are refused.
            if not ends.inputs or not all(self._asks_for_a_shape(problem) for problem in error.problems):
                return ""
            flags += "".join(f" --inputShape {quote(f'{name}:SIZES')}" for name in ends.inputs)
        except MnnconvError:
            return ""
        return f"to convert {ends.share:.0%} of its nodes and leave the rest to the app, use {flags}"

    def _asks_for_a_shape(self, problem: Problem) -> bool:
        return "--inputShape" in problem.reason or (self._framework == "CAFFE" and problem.node in self._refused)


def _shape_flags(shapes: Mapping[str, tuple[int, ...]]) -> str:
    values = (f"{name}:{','.join(map(str, shape))}" for name, shape in shapes.items())
    return " ".join(f"--inputShape {quote(value)}" for value in values)
