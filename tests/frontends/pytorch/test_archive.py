"""Reading .pt2 files: nothing in one runs, and one that cannot be read says why."""

import contextlib
import copy
import json
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path
from random import Random

import pytest
import torch
from torch import nn
from torch.export import Dim

import mnnconv
from fuzzing.corpus import Seed
from fuzzing.mutation import Mutator, slots
from mnnconv import InvalidModelError, MnnconvError, UnsupportedError
from mnnconv.frontends import pytorch
from mnnconv.frontends.pytorch import oracle
from mnnconv.frontends.selection import Selection
from tests.frontends.pytorch.programs import arrays, saved, tensor
from tests.support import assert_close

X = tensor(3, 4)
MUTANTS, WILD = 100, (None, [], {}, "", "x", -1, 0, 5, 2**40, -(2**63), 0.5, True)
PROGRAM, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """SELU makes PyTorch decompose an op."""
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("archive") / "model.pt2"
    saved(path, nn.Sequential(nn.Linear(4, 2), nn.SELU()), X, dynamic_shapes=({0: Dim.DYNAMIC},))
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def edited(records, tmp_path):
    """Writes the archive with other records. A function edits a record's JSON, and None removes the record."""

    def write(changes, compression=zipfile.ZIP_STORED):
        with zipfile.ZipFile(tmp_path / "edited.pt2", "w", compression) as archive:
            for name, content in (records | changes).items():
                if callable(content):
                    content(document := json.loads(records[name]))
                    content = json.dumps(document)
                if content is not None:
                    archive.writestr(f"model/{name}", content)
        return tmp_path / "edited.pt2"

    return write


class Marker:
    """Unpickling it makes an empty file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def nodes(document):
    return document["graph_module"]["graph"]["nodes"]


def payloads(marker, records):
    """Edits that make a marker file if they are run, each with whether `torch.export.load` runs it."""
    code = f"open({str(marker)!r}, 'w').close()"
    torch.save(Marker(marker), marker.with_name("pickled"))
    pickled = marker.with_name("pickled").read_bytes()

    def size(document):
        document["graph_module"]["graph"]["tensor_values"]["input"]["sizes"][0]["as_expr"]["expr_str"] = code

    def structure(document):
        signature = document["graph_module"]["module_call_graph"][0]["signature"]
        leaf, context = {"type": None, "context": None, "children_spec": []}, {"dict_context": ["output"]}
        context |= {"default_factory_module": "makes_marker", "default_factory_name": "x"}
        signature["out_spec"] = json.dumps(
            [1, {"type": "collections.defaultdict", "context": context, "children_spec": [leaf]}]
        )

    def call(target, **arguments):
        inputs = [{"name": name, "arg": argument} for name, argument in arguments.items()]
        return lambda document: nodes(document)[-1].update(target=target, inputs=inputs)

    marker.with_name("makes_marker.py").write_text(f"{code}\nx = list")
    linear, name = {"as_tensor": {"name": "linear"}}, {"as_string": str(marker)}
    as_pickle = {WEIGHTS: lambda d: d["config"]["0.bias"].update(use_pickle=True, path_name="weight_9")}
    return {
        "sample inputs": ({"data/sample_inputs/model.pt": pickled}, True),
        "weight": (as_pickle | {"data/weights/weight_9": pickled}, True),
        "old weights": ({"data/weights/model.pt": pickled, WEIGHTS: None}, True),
        "size": ({PROGRAM: size}, True),
        "structure": ({PROGRAM: structure}, True),
        "guard": ({PROGRAM: lambda d: d.update(guards_code=[f"{code} == 1"])}, False),
        "name": ({PROGRAM: records[PROGRAM].replace(b'"linear"', json.dumps(f"x = {code}; y").encode())}, False),
        "function": ({PROGRAM: call("torch.save", obj=linear, f=name)}, False),
        "builtin": ({PROGRAM: call("torch.ops.aten.save.default", item=linear, filename=name)}, False),
        "file": (
            {
                PROGRAM: call(
                    "torch.ops.aten.from_file.default", filename=name, shared={"as_bool": True}, size={"as_int": 4}
                )
            },
            False,
        ),
    }


@pytest.mark.filterwarnings("ignore")
def test_no_code_from_a_file_runs(edited, records, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    marker, refused = tmp_path / "marker", set()
    for name, (changes, pytorch_runs_it) in payloads(marker, records).items():
        path = edited(changes)
        for read in pytorch.load, lambda path: oracle.run(path, arrays({"input": X}), ["output"], Selection()):
            try:
                read(path)
            except MnnconvError:
                refused.add(name)
            assert not marker.exists(), name
        if pytorch_runs_it:
            with contextlib.suppress(Exception):
                torch.export.load(path)
            marker.unlink()
    assert refused == {"weight", "old weights", "function", "builtin", "file"}


def test_a_common_model_converts_without_pytorch(edited, tmp_path):
    path = edited({PROGRAM: lambda d: nodes(d)[-1].update(target="torch.ops.aten.gelu.default")})
    script = "import sys, mnnconv; mnnconv.convert(*sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, path, tmp_path / "model.mnn"], check=True)


def test_an_archive_that_was_zipped_again_or_comes_from_a_gpu_or_a_later_release(edited, records):
    expected = pytorch.load(edited({})).eval([X.numpy()])[0]
    program = json.loads(records[PROGRAM].replace(b'"cpu"', b'"cuda"'))
    program |= {"schema_version": {"major": 8, "minor": 99}, "new_field": []}
    path = edited({PROGRAM: json.dumps(program)}, zipfile.ZIP_DEFLATED)
    assert_close(pytorch.load(path).eval([X.numpy()])[0], expected)
    assert_close(oracle.run(path, arrays({"input": X}), ["output"], Selection())["output"], expected)


def meta(document):
    return document["config"]["0.weight"]["tensor_meta"]


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({WEIGHTS: None}, UnsupportedError, "PyTorch 2.8 or older"),
        ({PROGRAM: lambda d: d["schema_version"].update(major=9)}, UnsupportedError, r"PyTorch 2\..* in schema 9"),
        ({PROGRAM: None}, UnsupportedError, "AOTInductor"),
        ({PROGRAM: None, "models/a.json": b"{}", "models/b.json": b"{}"}, UnsupportedError, "'a', 'b'"),
        ({PROGRAM: b"{"}, InvalidModelError, "not a valid exported program"),
        ({PROGRAM: lambda d: nodes(d).reverse()}, InvalidModelError, "not a valid exported program"),
        ({PROGRAM: lambda d: nodes(d)[0].update(inputs=[])}, MnnconvError, "linear"),
        ({"data/weights/weight_0": None}, InvalidModelError, "lacks its record"),
        ({"data/weights/weight_0": b""}, InvalidModelError, "meta device"),
        ({"data/weights/weight_0": bytes(8)}, InvalidModelError, "beyond its data"),
        ({WEIGHTS: lambda d: meta(d).update(storage_offset={"as_int": -1})}, InvalidModelError, "beyond its data"),
        ({WEIGHTS: lambda d: meta(d).update(sizes=[{"as_int": 10**6}] * 2)}, UnsupportedError, "limit"),
        ({WEIGHTS: lambda d: meta(d).update(layout=1)}, UnsupportedError, "sparse"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_says_why(edited, changes, error, words):
    with pytest.raises(error, match=words):
        pytorch.load(edited(changes))


def test_a_mutated_program_converts_or_ends_in_one_of_our_errors(edited, tmp_path):
    def forward(x):
        y = x.view(x.shape[0], 2, -1).softmax(1)
        y[:, 0] += x[:, 1:3].sum(1, keepdim=True)
        return {"y": torch.cat([y, y[x[:, 0] > 0]]).transpose(0, 2), "z": nn.functional.max_pool1d(x, 2)}

    with zipfile.ZipFile(saved(tmp_path / "seed.pt2", forward, X, dynamic_shapes=({0: Dim.DYNAMIC},))) as archive:
        program = archive.read("seed/" + PROGRAM)
    outcomes = Counter()
    for number in range(MUTANTS):
        rng, document = Random(number), json.loads(program)
        graph = document["graph_module"]["graph"]
        places = list(slots(rng.choice([document, graph["nodes"], [node["inputs"] for node in graph["nodes"]]])))
        slot = rng.choice(places)
        slot.owner[slot.key] = rng.choice([copy.deepcopy(rng.choice(places).value), rng.choice(WILD)])
        try:
            mnnconv.convert(edited({PROGRAM: json.dumps(document)}), tmp_path / "model.mnn")
            outcomes["converted"] += 1
        except MnnconvError:
            outcomes["refused"] += 1
    assert min(outcomes["converted"], outcomes["refused"]) > MUTANTS // 10


def test_the_fuzzer_mutates_whole_archives(tmp_path):
    seed = Seed.read(saved(tmp_path / "seed.pt2", nn.Sequential(nn.Linear(4, 2), nn.ReLU()), X), {})
    mutator, outcomes = Mutator([seed]), Counter()
    for number in range(MUTANTS // 2):
        try:
            pytorch.load(mutator.mutant(number).write(tmp_path))
            outcomes["read"] += 1
        except MnnconvError:
            outcomes["refused"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > MUTANTS // 10


@pytest.mark.filterwarnings("ignore")
def test_torchscript_and_checkpoints_get_the_lines_that_export_them(tmp_path):
    model = nn.Linear(4, 2)
    torch.jit.trace(model, X).save(tmp_path / "script.pt")
    torch.save(model.state_dict(), tmp_path / "weights.pt2")
    for name, what in ("script.pt", "TorchScript"), ("weights.pt2", "checkpoint"):
        with pytest.raises(InvalidModelError, match=what) as refusal:
            mnnconv.convert(tmp_path / name, tmp_path / "model.mnn")
    lines = [line.strip() for line in str(refusal.value).splitlines()[1:]]
    assert len(lines) == 3
    with contextlib.chdir(tmp_path):
        exec("\n".join(lines), {"torch": torch, "model": model, "example_input": X})
    assert mnnconv.convert(tmp_path / "model.pt2", tmp_path / "model.mnn").framework == "TORCH"
