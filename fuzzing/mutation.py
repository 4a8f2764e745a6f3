"""Damaging a seed: its bytes, or more often its fields, so that the file still parses."""

from __future__ import annotations

import copy
import math
import pickle
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from random import Random
from typing import Any, NamedTuple

import numpy as np

from fuzzing.corpus import Seed
from fuzzing.formats import FORMATS, graph_as_text

BYTE_SHARE = 0.2
SMALL = (-3, -2, -1, 0, 0, 1, 2, 3, 4, 5, 7, 16, 17, 33, 255)
LARGE = (-129, 1000, 65537, 1 << 24, 1 << 30, 2**31 - 1, -(2**31), 2**32 + 1, 2**63 - 1, -(2**63))
FLOATS = (0.0, -0.0, -1.0, 0.5, 3.0, 1e-42, 1e-9, 1e4, 1e12, 3e38, -3e38, math.inf, -math.inf, math.nan)
TEXTS = ("", "^", ":", "x:-1", "a:b:c", "../x", "\0", "\x1b[2J", "{}", "名")
NUMBER = re.compile(r"-?[\d.]+(e-?\d+)?")


class Slot(NamedTuple):
    """A place in a tree. Slots of one `role` hold the same kind of thing."""

    owner: Any
    key: Any
    role: tuple[str, ...]

    @property
    def value(self) -> Any:
        return self.owner[self.key]

    @property
    def weight(self) -> int:
        """A changed name mostly ends in the same few errors; a changed number reaches further."""
        value = self.value
        if isinstance(value, str):
            return 6 if NUMBER.fullmatch(value) else 1
        return 6 if isinstance(value, int | float | np.ndarray) or self.key in ("raw_data", "tensor_content") else 1


def slots(tree: Any, role: tuple[str, ...] = ()) -> Iterator[Slot]:
    if isinstance(tree, list):
        found = [Slot(tree, i, (*role[-2:], "[]")) for i in range(len(tree))]
    elif isinstance(tree, dict):
        found = [Slot(tree, key, (*role[-2:], key)) for key in tree]
    elif hasattr(tree, "__dict__") and not isinstance(tree, str):
        found = [Slot(vars(tree), key, (type(tree).__name__, key)) for key in vars(tree)]
    else:
        found = []
    for slot in found:
        if slot.value is not None:
            yield slot
            yield from slots(slot.value, slot.role)


class Mutator:
    """Mutant `number` depends on the seeds and on that number alone. The frameworks take turns."""

    def __init__(self, seeds: Sequence[Seed]) -> None:
        self.seeds: dict[str, list[Seed]] = defaultdict(list)
        self._trees: dict[bytes, bytes] = {}
        self._donors: dict[tuple[str, ...], dict[bytes, None]] = defaultdict(dict)
        for seed in seeds:
            self.seeds[seed.framework].append(seed)
            for suffix, data in seed.files.items():
                tree = FORMATS[suffix].parse(data)
                self._trees[data] = pickle.dumps(tree)
                for slot in slots(tree):
                    self._donors[suffix, *slot.role][pickle.dumps(slot.value)] = None

    def mutant(self, number: int) -> Seed:
        rng = Random(number)
        seed = rng.choice(self.seeds[sorted(self.seeds)[number % len(self.seeds)]])
        suffix = ".prototxt" if ".prototxt" in seed.files and rng.random() < 0.8 else next(iter(seed.files))
        data = original = seed.files[suffix]
        bytewise = rng.random() < BYTE_SHARE
        while data == original:
            if bytewise:
                data = _damaged(graph_as_text(data) if suffix == ".pb" and rng.random() < 0.2 else data, rng)
            else:
                with suppress(Exception):  # the format cannot hold what was made
                    data = self._edited(suffix, data, rng)
        return replace(seed, files=seed.files | {suffix: data})

    def _edited(self, suffix: str, data: bytes, rng: Random) -> bytes:
        tree = pickle.loads(self._trees[data])
        places = list(slots(tree))
        for slot in rng.choices(places, [place.weight for place in places], k=rng.choice((1, 1, 1, 2, 2, 4))):
            donor = pickle.loads(rng.choice(list(self._donors[suffix, *slot.role])))
            sibling = rng.choice([other for other in places if other.role == slot.role]).value
            _edit(slot, donor, copy.deepcopy(sibling), rng)  # a copy, as it may hold the slot
        return FORMATS[suffix].build(tree)


def _edit(slot: Slot, donor: Any, sibling: Any, rng: Random) -> None:
    """`donor` has the slot's role in some seed, and `sibling` in this one. That swaps ops and rewires graphs."""
    owner, key, value, draw = slot.owner, slot.key, slot.value, rng.random()
    if draw < 0.08:
        del owner[key]
    elif draw < 0.16 and isinstance(owner, list):
        owner.insert(rng.randint(0, len(owner)), rng.choice((value, donor)))
    elif draw < 0.3:
        owner[key] = rng.choice((donor, sibling))
    elif isinstance(value, list) and value and not isinstance(value[0], int | float):
        value.append(rng.choice(donor))
    elif isinstance(value, dict):
        value.update([rng.choice(list(donor.items()))])
    elif isinstance(value, str) and not NUMBER.fullmatch(value):
        owner[key] = rng.choice((donor, donor, sibling, sibling, type(value)(rng.choice(TEXTS))))
    else:
        owner[key] = _varied(value, rng) if isinstance(value, int | float | str | bytes | list | np.ndarray) else donor


def _varied(value: Any, rng: Random) -> Any:
    match value:
        case bool():
            return not value
        case int():
            return rng.choice((value + 1, value - 1, value * 2, *rng.choices(SMALL, k=3), *rng.choices(LARGE, k=2)))
        case float():
            return rng.choice(FLOATS)
        case str():
            return str(_varied(int(value) if value.lstrip("-").isdigit() else float(value), rng))
        case list():
            return rng.choice(
                ([], value[:-1], value[::-1], value * 2, value + [1] * 40, [_varied(1, rng)] * len(value))
            )
        case bytes():
            return _varied(np.frombuffer(value, np.uint8), rng).tobytes()
    array = value.copy()
    if rng.random() < 0.15:
        return np.resize(array, rng.choice((0, array.size - 1, array.size + 1, 2 * array.size)))
    words = array
    if array.itemsize == 1 and array.size % 4 == 0 and rng.random() < 0.8:  # raw bytes, most likely of wider numbers
        words = array.view(rng.choice(("<i4", "<i4", "<f4", "<i8" if array.size % 8 == 0 else "<i4")))
    index = rng.randrange(words.size)
    words[index] = np.array(_varied(words[index].item(), rng)).astype(words.dtype)
    return array


def _damaged(original: bytes, rng: Random) -> bytes:
    data = bytearray(original)
    for _ in range(rng.choice((1, 1, 2, 4))):
        at, other, length = rng.randrange(len(data)), rng.randrange(len(data)), rng.choice((1, 4, 8, 32))
        match rng.randrange(10):
            case 0:
                del data[at + 1 :]
            case 1:
                del data[at + 1 : at + 1 + length]
            case 2:
                data[at:at] = data[other : other + length]
            case 3:
                data[at : at + length] = data[other : other + length]
            case 4 | 5:
                data[at & ~3 : (at & ~3) + 4] = (rng.choice(SMALL + LARGE) % 2**32).to_bytes(4, "little")
            case 6:
                data[at] = rng.randrange(256)
            case _:
                data[at] ^= 1 << rng.randrange(8)
    return bytes(data)
