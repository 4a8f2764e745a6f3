"""Fake quantization whose scale is learned (LSQ). The rounding and its gradients are PyTorch's."""

from __future__ import annotations

import torch
from torchao.quantization.pt2e import FakeQuantizeBase

from mnnconv.schema.int8.grid import Grid

WEIGHT_LIMIT = 127


class LearnedScale(FakeQuantizeBase):  # type: ignore[misc]
    """The parameter is the scale's logarithm, so one learning rate suits all scales, and none can turn negative.

    With an `axis`, there is a scale for each place along it. The zero point stays as it is given.
    """

    dtype = torch.int8

    def __init__(self, scale: torch.Tensor, zero: int, low: int, high: int, axis: int | None = None) -> None:
        super().__init__()
        self.quant_min, self.quant_max, self.ch_axis = low, high, axis
        self.qscheme = torch.per_tensor_affine if axis is None else torch.per_channel_symmetric
        self.log_scale = torch.nn.Parameter(scale.log())
        self.register_buffer("zero_point", torch.full_like(scale, zero))

    @staticmethod
    def on(grid: Grid) -> LearnedScale:
        return LearnedScale(torch.tensor([grid.scale]), grid.zero, grid.low, grid.high)

    @staticmethod
    def for_weights(weights: torch.Tensor, axis: int) -> LearnedScale:
        """The largest weight of each output channel gets the largest integer."""
        largest = weights.detach().movedim(axis, 0).flatten(1).abs().amax(1)
        scale = torch.where(largest > 0, largest, largest.max().clamp(min=1e-6)) / WEIGHT_LIMIT
        return LearnedScale(scale, 0, -WEIGHT_LIMIT, WEIGHT_LIMIT, axis)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.fake_quant_enabled[0]:
            return x
        parameters, ends = (self.log_scale.exp(), self.zero_point), (self.quant_min, self.quant_max)
        if self.ch_axis is None:
            return torch._fake_quantize_learnable_per_tensor_affine(x, *parameters, *ends)
        return torch._fake_quantize_learnable_per_channel_affine(x, *parameters, self.ch_axis, *ends)

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.log_scale.detach().exp(), self.zero_point.long()
