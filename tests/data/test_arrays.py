import ast
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mnnconv.data import arrays


@pytest.mark.parametrize("read", [arrays.load, lambda path: arrays.mapped(path, path)], ids=["loaded", "mapped"])
def test_no_two_threads_parse_a_header_at_once(tmp_path, monkeypatch, read):
    np.save(path := tmp_path / "x.npy", np.arange(3))
    parse, inside, counts = ast.literal_eval, [], []

    def slowly(text):
        inside.append(text)
        time.sleep(0.01)
        counts.append(len(inside))
        inside.pop()
        return parse(text)

    monkeypatch.setattr(ast, "literal_eval", slowly)
    with ThreadPoolExecutor(4) as pool:
        assert [array.tolist() for array in pool.map(read, [path] * 4)] == [[0, 1, 2]] * 4
    assert counts == [1] * 4
