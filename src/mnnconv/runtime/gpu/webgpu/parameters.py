"""The numbers of a list of calls: each shader's block of parameters, and each dispatch's work-groups."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Sequence

import numpy as np

from mnnconv.runtime.gpu.driver import Call, aligned
from mnnconv.runtime.gpu.wgsl.module import Shader

_WORD = 4


class Parameters:
    """The blocks lie side by side in `words`, from `starts` in bytes. The calls' ranges follow them."""

    def __init__(self, calls: Sequence[Call], shaders: Sequence[Shader]) -> None:
        *self.starts, end = itertools.accumulate((aligned(shader.size) for shader in shaders), initial=0)
        self._numbers = np.ones(end // _WORD + 3 * len(calls), np.int32)
        self.words, self._items = self._numbers[: end // _WORD], self._numbers[end // _WORD :].reshape(-1, 3)
        self.words[:] = 0
        self._late: dict[int, int] = {}  # the register of a position in `_numbers`
        for index, (call, shader, start) in enumerate(zip(calls, shaders, self.starts, strict=True)):
            for name, offset in shader.offsets.items():
                if isinstance(value := call.arguments.get(name), bytes | list):
                    self._set((start + offset) // _WORD, value)
            self._set(self.words.size + 3 * index, call.items)
        self._positions, self._registers = np.array(list(self._late.items()), np.intp).reshape(-1, 2).T
        self._group_sizes = np.array([call.kernel.group for call in calls], np.int32)
        self._groups_at, self._fold_at = (
            np.array(
                [(at + shader.offsets[name]) // _WORD for at, shader in zip(self.starts, shaders, strict=True)], int
            )
            for name in ("groups", "fold")
        )

    @property
    def late(self) -> bool:
        """Whether any number waits to be bound."""
        return bool(self._late)

    def _set(self, position: int, lanes: bytes | Sequence[int]) -> None:
        if isinstance(lanes, bytes):
            self._numbers[position : position + len(lanes) // _WORD] = np.frombuffer(lanes, np.int32)
            return
        for at, lane in enumerate(lanes, position):
            if (register := getattr(lane, "register", None)) is None:
                self._numbers[at] = lane
            else:
                self._late[at] = register

    def bind(self, registers: array[int]) -> None:
        values = np.frombuffer(registers, np.int64)[self._registers]
        if (values != values.astype(np.int32)).any():
            raise ValueError("a register does not fit in 32 bits")
        self._numbers[self._positions] = values

    def grids(self, most_groups: int) -> np.ndarray:
        """The work-groups of each call on three axes. It also tells the shaders how they are laid out.

        Where the first axis has more than the device allows, 2 ** fold neighbours on it move to the third.
        """
        grids = self._items.astype(np.int64)
        groups = self._items[:, 0] // self._group_sizes
        folds = np.ceil(np.log2(np.maximum(groups / most_groups, 1))).astype(np.int64)
        self.words[self._groups_at], self.words[self._fold_at] = groups, folds
        grids[:, 0] = -(-groups >> folds)
        grids[:, 2] <<= folds
        return grids
