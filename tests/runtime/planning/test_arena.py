import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnnconv.ir.tape import Tape
from mnnconv.runtime.binding import Binder
from mnnconv.runtime.planning.arena import Lifetime, place

lifetimes = st.builds(
    lambda size, first, span: Lifetime(size, first, first + span),
    st.integers(1, 1000),
    st.integers(0, 10),
    st.integers(0, 5),
)


@given(st.lists(lifetimes, max_size=30))
def test_buffers_alive_together_never_overlap(buffers):
    offsets, size = place(buffers)
    placed = list(zip(buffers, offsets, strict=True))
    assert all(offset % 64 == 0 and offset + buffer.size <= size for buffer, offset in placed)
    for (a, at), (b, bt) in itertools.combinations(placed, 2):
        assert a.last < b.first or b.last < a.first or at + a.size <= bt or bt + b.size <= at


def test_a_chain_needs_two_buffers():
    assert place([Lifetime(640, step, step + 1) for step in range(20)])[1] == 1280


@pytest.mark.parametrize("seed", range(10))
def test_symbolic_sizes_never_overlap_at_any_value(seed):
    rng, tape = random.Random(seed), Tape()
    n = tape.input(0, 0, 9)
    sizes = [100, 5000, n, n * 64, n * n * 4, 3000 // n + 1]
    buffers = [Lifetime(rng.choice(sizes), first := rng.randrange(30), first + rng.randrange(8)) for _ in range(50)]
    offsets, size = place(buffers)
    binder = Binder(tape)
    for value in (1, 9, 40, 700):
        bound = binder.bind(((value,),))
        spans = [(bound(start), bound(start) + bound(b.size), b) for start, b in zip(offsets, buffers, strict=True)]
        assert all(start % 64 == 0 and end <= bound(size) for start, end, _ in spans)
        for (start, end, a), (other_start, other_end, b) in itertools.combinations(spans, 2):
            assert a.last < b.first or b.last < a.first or end <= other_start or other_end <= start
