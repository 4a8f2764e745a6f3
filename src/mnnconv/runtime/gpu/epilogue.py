"""The stages of a layer as arguments of the kernel that applies them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from mnnconv.ir import Value, ops
from mnnconv.runtime.gpu import vec4
from mnnconv.runtime.gpu.builder import Builder
from mnnconv.runtime.gpu.formula import is_activation
from mnnconv.runtime.gpu.script import Script
from mnnconv.runtime.planning.dataflow import Step
from mnnconv.runtime.planning.fusion import NO_CLIP, FusedOp
from mnnconv.runtime.planning.view import View

_VECTORS = ("bias", "scale", "shift", "slope")  # as in common.cl


def layer_step(layer: FusedOp, emit: Callable[[FusedOp, Builder], str]) -> Step[Builder]:
    """A function that is no usual activation takes a launch of its own."""

    def emit_all(b: Builder) -> str:
        algorithm = emit(layer, b)
        if not is_activation(layer.function):
            b.compute("float", [b[layer.output]], b[layer.output], function=layer.function)
        return layer.describe(algorithm)

    return Step(layer.nodes, emit_all)


@dataclass(frozen=True)
class Epilogue:
    """The residual has the shape of the output as the kernel sees it, channels last."""

    vectors: dict[str, View] = field(default_factory=dict)
    residual: View | None = None
    clip: ops.Clip = NO_CLIP
    function: str = "identity"
    alpha: float = 0

    @staticmethod
    def of(b: Builder, layer: FusedOp, bias: Value | None = None, channels: int = -1) -> Epilogue:
        """`channels` is the axis of the layer's output that the kernel sees last."""
        given = {"bias": bias, "slope": layer.slope, **dict(zip(("scale", "shift"), layer.affine, strict=False))}
        residual = b[layer.residual].broadcast(layer.output.type.sizes).move(channels, -1) if layer.residual else None
        function = layer.function if is_activation(layer.function) else "identity"
        return Epilogue({k: b[v] for k, v in given.items() if v}, residual, layer.clip, function, layer.alpha)

    def with_residual(self, residual: View | None) -> Epilogue:
        return replace(self, residual=residual)

    @property
    def activation(self) -> dict[str, Any]:
        return {"low": self.clip.low, "high": self.clip.high, "function": self.function, "alpha": self.alpha}

    def arguments(self, script: Script) -> dict[str, Any]:
        """All but the output and the residual."""
        names = list(self.vectors)
        table = vec4.stacked(script, list(self.vectors.values())) if names else None
        starts = [names.index(name) * table.strides[0] if table and name in names else -1 for name in _VECTORS]
        return {"vectors": table, "starts": starts, **self.activation}

    def for_image(self, script: Script, y: View) -> dict[str, Any]:
        """The arguments of a kernel that makes `y`, as [images, lines, pixels, channels]."""
        arguments = {"y": y, "y_size": y.shape[1:3], "y_pitch": y.pitch, "channels": y.shape[-1]}
        if self.residual:
            residual = vec4.rows(script, self.residual)
            arguments |= {"residual": residual, "residual_pitch": residual.pitch}
        return arguments | self.arguments(script)
