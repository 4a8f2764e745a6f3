import gc

import pytest

from mnnconv import memory


@pytest.mark.parametrize("size", [0, 1, memory.MIN_HUGE_USE - 1, memory.MIN_HUGE_USE, memory.HUGE_PAGE + 1])
def test_blocks_are_aligned_and_zero(size):
    block = memory.allocate(size)
    assert len(block) == size
    assert not block.any()
    assert not size or block.ctypes.data % memory.ALIGNMENT == 0


@pytest.mark.parametrize("enabled", [False, True])
def test_the_collector_is_left_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(ZeroDivisionError), memory.collector_paused():
            1 / gc.isenabled()
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
