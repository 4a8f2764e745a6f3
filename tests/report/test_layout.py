from hypothesis import given
from hypothesis import strategies as st

from mnnconv.report.layout import BOX_WIDTH, arrange


@st.composite
def graphs(draw):
    count = draw(st.integers(1, 40))
    return [sorted(draw(st.sets(st.integers(0, i - 1), max_size=3))) if i else [] for i in range(count)]


@given(graphs())
def test_edges_go_down_and_nothing_overlaps(sources):
    placed = arrange(sources)
    assert [(edge.source, edge.target) for edge in placed.edges] == [(s, t) for t, of in enumerate(sources) for s in of]
    boxes = list(zip(placed.rows, placed.xs, strict=True))
    for i, (row, x) in enumerate(boxes):
        assert BOX_WIDTH / 2 <= x <= placed.width - BOX_WIDTH / 2 + 1
        assert all(abs(x - other) > BOX_WIDTH for its_row, other in boxes[:i] if its_row == row)
    for edge in placed.edges:
        first, last = placed.rows[edge.source], placed.rows[edge.target]
        assert first < last
        for row, lane in zip(range(first + 1, last), edge.lanes, strict=True):
            assert all(abs(lane - x) > BOX_WIDTH / 2 for its_row, x in boxes if its_row == row)


def test_repeated_blocks_stay_in_line():
    sources = [[]]
    for start in range(0, 70, 7):  # attention: two branches meet, then a third, then the shortcut
        block = [[0], [0], [1, 2], [3], [0], [4, 5], [6, 0]]
        sources += [[start + i for i in read] for read in block]
    assert len(set(arrange(sources).xs[::7])) == 1


def test_long_edges_take_no_lanes():
    chain = [[], *([i] for i in range(2000))]
    placed = arrange([*chain, range(2001)])
    assert sum(len(edge.lanes or ()) for edge in placed.edges) == sum(range(40))
    assert placed.edges[2000].lanes is None
