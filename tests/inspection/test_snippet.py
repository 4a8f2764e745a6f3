"""The printed program is run as a user would: copied from the terminal into a Python that has stock MNN."""

import subprocess
import sys

import numpy as np
import pytest

from mnnconv import Session, convert
from tests.support import assert_close
from tests.support.commands import mnnconv, save_net

HOSTILE = "a'\"\\\n{x}\x1b[2J ##[é名'); raise SystemExit(7) #"
SAVING = """
results = [expr.convert(y, expr.NCHW) if y.data_format == expr.NC4HW4 else y for y in net.forward(inputs)]
np.savez("outputs.npz", *(y.read() for y in results))
"""


def check_snippet(path, folder, *flags, scalars=None):
    out = mnnconv("inspect", path, *flags).out
    program = out[out.index("# To run it in stock MNN:") :]
    done = subprocess.run([sys.executable, "-c", program + SAVING], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done
    assert "\x1b" not in done.stdout
    session = Session(path)
    shapes = {x["name"]: x["shape"] for x in mnnconv("run", path, *flags, "--json").json["inputs"]}
    wanted = session.run({name: np.ones(shapes[name], x.dtype) for name, x in session.inputs.items()} | (scalars or {}))
    for (name, want), got in zip(wanted.items(), np.load(folder / "outputs.npz").values(), strict=True):
        assert repr(name) in done.stdout
        assert_close(got, want.astype(got.dtype))


def test_hostile_names_stay_names(tmp_path):
    source = save_net(tmp_path / "net.onnx", rename={"image": HOSTILE, "scores": HOSTILE + "out"})
    check_snippet(convert(source, tmp_path / 'it\'s "a" {net}.mnn').path, tmp_path, "--inputShape", "2,3,8,8")


def test_integers_booleans_and_scalars(build, tmp_path):
    text = """net (int64[N,L] ids, bool[N,L] keep, float rate, uint8[2] bytes) => (float[N,L] y, float[2] z) {
        a = Cast <to = 1> (ids)
        y = Where(keep, a, rate)
        z = Cast <to = 1> (bytes)
    }"""
    check_snippet(build(text), tmp_path, scalars={"rate": np.float32(0.5)})


@pytest.mark.parametrize("name", ["mnn/ultraface_slim_2019.mnn", "tf/fsrcnn_x2.pb"])
def test_packed_and_channels_last_inputs(shared, tmp_path, name):
    source = shared / "models" / name
    check_snippet(source if source.suffix == ".mnn" else convert(source, tmp_path / "net.mnn").path, tmp_path)
