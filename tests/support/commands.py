"""Running the commands in this process, and small models to run them on."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper, parser

from mnnconv import cli
from tests.support.data import randn

# A classifier with two outputs, and a dynamic batch, height and width.
NET = """net (float[N,3,H,W] image) => (float[N,5] scores, float[N,4,H,W] features) {
    conv = Conv <pads = [1,1,1,1]> (image, w, b)
    features = Relu(conv)
    pooled = GlobalAveragePool(features)
    flat = Flatten(pooled)
    logits = MatMul(flat, dense)
    scores = Softmax(logits)
}"""


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def failed(self, code, *words):
        """It ended with `code` and one line on stderr that has each of `words`."""
        assert self.code == code, self
        assert self.err.startswith("error: "), self
        assert self.err.count("\n") == 1, self
        assert all(str(word) in self.err for word in words), self
        return True


def _ran(entry, arguments):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        code = entry([str(argument) for argument in arguments])
    return Ran(code, out.getvalue(), err.getvalue())


def mnnconv(*arguments):
    return _ran(cli.main, arguments)


def mnnconvert(*arguments):
    return _ran(cli.mnnconvert, arguments)


def save_onnx(path, text, rename=None, **weights):
    """A model in ONNX's text syntax. `rename` gives tensors names that the syntax cannot spell."""
    model = parser.parse_model('<ir_version: 8, opset_import: ["" : 17]>' + text)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    for x in (*model.graph.input, *model.graph.output):
        x.name = (rename or {}).get(x.name, x.name)
    for node in model.graph.node:
        for names in node.input, node.output:
            names[:] = [(rename or {}).get(name, name) for name in names]
    onnx.save(model, path, format="protobuf")
    return path


def save_net(path, seed=0, text=NET, **options):
    weights = {"w": randn(4, 3, 3, 3, seed=seed), "b": randn(4), "dense": randn(4, 5)}
    return save_onnx(path, text, **weights, **options)


def save_dense(path, seed=0):
    """One layer with enough weights to be stored externally."""
    text = "dense (float[1,64] x) => (float[1,32] y) { y = MatMul(x, w) }"
    return save_onnx(path, text, w=randn(64, 32, seed=seed))


def save_testdir(folder, inputs, outputs, encoding="utf-8", newline="\n"):
    folder.mkdir()
    described = {"inputs": [{"name": n, "shape": a.shape} for n, a in inputs.items()], "outputs": list(outputs)}
    (folder / "input.json").write_text(json.dumps(described, indent=1), encoding, newline=newline)
    for name, array in (inputs | outputs).items():
        (folder / f"{name}.txt").write_text("\n".join(map(str, np.ravel(array))), encoding, newline=newline)
    return folder
