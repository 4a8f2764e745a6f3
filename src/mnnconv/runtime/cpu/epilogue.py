"""The arguments of a C `epilogue`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mnnconv.ir import Value
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.planning.fusion import NO_CLIP, FusedOp
from mnnconv.runtime.planning.layout import adjacent
from mnnconv.runtime.planning.view import View


@dataclass(slots=True)
class Epilogue:
    """A layer's stages as tensors. The residual has the shape of the output as the kernel sees it, channels last."""

    fields: dict[str, Any]
    residual: View | None = None

    @staticmethod
    def of(b: Builder, layer: FusedOp, bias: Value | None = None, channels: int = -1) -> Epilogue:
        """`channels` is the axis of the layer's output that the kernel sees last."""
        clip = layer.clip
        fields: dict[str, Any] = {"low": clip.low, "high": clip.high, "function": layer.function, "alpha": layer.alpha}
        if bias:
            fields["bias"] = adjacent(b, b[bias])
        if layer.slope:
            fields["slope"] = adjacent(b, b[layer.slope])
        if layer.affine:
            fields["scale"], fields["shift"] = (adjacent(b, b[value]) for value in layer.affine)
        if not layer.residual:
            return Epilogue(fields)
        return Epilogue(fields, adjacent(b, b[layer.residual].broadcast(layer.output.type.sizes).move(channels, -1)))

    def with_residual(self, residual: View | None) -> Epilogue:
        return Epilogue(self.fields, residual)

    def repeated(self, b: Builder, times: int) -> Epilogue:
        """The epilogue of an output that has several pixels side by side as the channels of one."""

        def repeat(vector: View) -> View:
            size = times * vector.size
            return b.prepare(
                [vector], ("repeated", times), size, lambda s, data: s.copy(vector, data.split(0, times, vector.size))
            )

        fields = {name: repeat(v) if isinstance(v, View) else v for name, v in self.fields.items()}
        return Epilogue(fields, self.residual)

    def arguments(self, residual_stride: int | None = None) -> dict[str, Any]:
        """By default the residual's stride is the pitch of its rows."""
        if residual_stride is None and self.residual:
            residual_stride = self.residual.pitch
        return {**self.fields, "residual": self.residual, "residual_stride": residual_stride}


NO_EPILOGUE = Epilogue({"low": NO_CLIP.low, "high": NO_CLIP.high})
