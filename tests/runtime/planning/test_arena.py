import itertools

from hypothesis import given
from hypothesis import strategies as st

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
