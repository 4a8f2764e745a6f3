"""Random ops: onnxruntime's distributions in both runtimes, and every check on the same noise."""

import numpy as np
import onnx
import pytest

import mnnconv
from mnnconv import schema
from mnnconv.ir import ops
from mnnconv.verification import distributions
from tests.frontends.onnx.models import parse, reference, translated
from tests.support import assert_same_distribution, check_file, randn, stock
from tests.support.commands import mnnconv as run

N = 20000
EVERY_OP = f"""g (float[n,4] x, float[2,3] logits, bool training) => (
    float[] a, float[] b, float[] c, float[] d, int64[] e, float[] f, bool[] m, float[] s
) <float rate = {{0.3}}> {{
    a = RandomUniform <shape = [{N}], low = -2.0, high = 5.0, seed = 3.0> ()
    b = RandomNormal <shape = [2, {N}], mean = 1.0, scale = 3.0> ()
    c = RandomUniformLike <high = 2.0> (x)
    d = RandomNormalLike <scale = 0.5> (x)
    e = Multinomial <sample_size = {N}, dtype = 7> (logits)
    f, m = Dropout(x, rate, training)
    g = RandomNormalLike(x)
    h = RandomNormalLike(x)
    s = Sub(g, h)
}}"""
FEEDS = {"x": randn(N // 4, 4), "logits": randn(2, 3), "training": np.array(True)}

# Like VITS, it draws durations, and then as much noise as they add up to.
VOICE = """g (int64[1,n] tokens, float[2] scales) => (float[] audio)
<int64 zero = {0}, int64 one = {1}, int64[1] second = {1}> {
    embedded = Gather(table, tokens)
    text = Transpose <perm = [0, 2, 1]> (embedded)
    mean = Conv <pads = [1, 1]> (text, encoder)
    jitter = RandomNormalLike(mean)
    duration_scale = Gather(scales, zero)
    scaled_jitter = Mul(jitter, duration_scale)
    jittered = Add(mean, scaled_jitter)
    logs = Conv(jittered, predictor)
    lengths = Exp(logs)
    durations = Ceil(lengths)
    ends = CumSum(durations, two)
    total = ReduceSum <keepdims = 0> (durations)
    frames = Range(start, total, step)
    column = Unsqueeze(frames, second)
    before_end = Less(column, ends)
    starts = Sub(ends, durations)
    after_start = GreaterOrEqual(column, starts)
    within = And(before_end, after_start)
    path = Cast <to = 1> (within)
    aligned = Transpose <perm = [0, 2, 1]> (path)
    prior = MatMul(mean, aligned)
    noise = RandomNormalLike(prior)
    noise_scale = Gather(scales, one)
    scaled_noise = Mul(noise, noise_scale)
    latent = Add(prior, scaled_noise)
    wave = ConvTranspose <strides = [4]> (latent, decoder)
    audio = Tanh(wave)
}"""
SPOKEN = {"tokens": np.array([[3, 1, 4, 1, 5, 9, 2, 6]]), "scales": np.float32([0.8, 0.667])}


def converted(model, folder):
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx", mnnconv.convert(folder / "m.onnx", folder / "m.mnn").path


@pytest.fixture(scope="module")
def voice(tmp_path_factory):
    weights = {"table": randn(10, 16), "encoder": randn(16, 16, 3) / 7, "predictor": randn(1, 16, 1) / 5}
    numbers = {"two": np.int64(2), "start": np.float32(0), "step": np.float32(1)}
    model = parse(VOICE, decoder=randn(16, 1, 8) / 8, **weights, **{k: np.asarray(v) for k, v in numbers.items()})
    folder = tmp_path_factory.mktemp("voice")
    np.savez(folder / "spoken.npz", **SPOKEN)
    return *converted(model, folder), folder / "spoken.npz"


def test_distributions_are_those_of_onnxruntime(tmp_path):
    source, path = converted(parse(EVERY_OP), tmp_path)
    (expected,) = reference(source, [FEEDS])
    for results in (mnnconv.Session(path).run(FEEDS), stock().run(path, FEEDS)):
        for name, array in expected.items():
            assert_same_distribution(results[name], array, name)
        for row, wanted in zip(results["e"], expected["e"], strict=True):
            assert_same_distribution(row, wanted, "a row of classes")
    assert mnnconv.verify(path, source, input=FEEDS, stock=True).passed


def test_bernoulli_follows_the_standard(tmp_path):
    """onnxruntime runs the standard's function body, which gives 1 with the probability 1 - p."""
    source, path = converted(parse("g (float[4,n] p) => (float[] y) { y = Bernoulli(p) }"), tmp_path)
    feeds = {"p": np.repeat(np.float32([[0], [0.2], [0.9], [1]]), N, 1)}
    for results in (mnnconv.Session(path).run(feeds), stock().run(path, feeds)):
        assert results["y"].mean(1) == pytest.approx([0, 0.2, 0.9, 1], abs=0.02)
        assert results["y"].mean(1)[[0, 3]].tolist() == [0, 1]
    assert mnnconv.verify(path, source, input=feeds).passed


def test_an_inactive_dropout_changes_nothing(tmp_path):
    _, path = converted(parse(EVERY_OP), tmp_path)
    feeds = FEEDS | {"training": np.array(False)}
    for results in (mnnconv.Session(path).run(feeds), stock().run(path, feeds)):
        np.testing.assert_array_equal(results["f"], FEEDS["x"])
    never = parse("g (float[2] x) => (float[2] y) <bool t = {1}, float r = {0}> { y = Dropout(x, r, t) }")
    assert not schema.read(converted(never, tmp_path)[1]).graph.draws


def test_noise_in_a_loop_and_in_a_function(tmp_path):
    model = parse("""g (float[2,50] x) => (float[] y, float[] steps) <int64 n = {3}> {
        y, steps = Loop(n, , x) <body = b (int64 i, bool go, float[2,50] v) => (bool on, float[2,50] w, float[2,50] u) {
            on = Identity(go)
            u = local.Noise(v)
            w = Add(v, u)
        }>
    }
    <domain: "local", opset_import: ["" : 18]> Noise (a) => (b) { b = RandomNormalLike(a) }""")
    source, path = converted(model, tmp_path)
    assert mnnconv.verify(path, source, stock=True).passed
    assert len({step.tobytes() for step in stock().run(path, {"x": randn(2, 50)})["steps"]}) == 3


def test_a_voice_without_noise_is_exact(voice):
    source, path, _ = voice
    silent = SPOKEN | {"scales": np.zeros(2, np.float32)}
    check_file(path, silent, *reference(source, [silent]))


def test_every_check_gives_both_sides_the_same_noise(voice, tmp_path):
    source, path, spoken = voice
    saved = tmp_path / "reference.npz"
    result = run(
        "verify",
        path,
        "--against",
        source,
        "--input",
        spoken,
        "--stock",
        "--layers",
        "--save-reference",
        saved,
        "--json",
    )
    report = result.json
    assert report["passed"]
    assert max(output["rel_l2"] for output in report["outputs"]) < 1e-4
    assert [(draw["runtime"], draw["distribution"], len(draw["ops"])) for draw in report["random_ops"]] == [
        ("mnnconv", "normal", 2),
        ("stock", "normal", 2),
    ]
    assert "with the same noise on both sides" in run("verify", path, "--reference", saved).out
    assert mnnconv.verify(path, path, input=SPOKEN).worst_rel_l2 < 1e-4


def test_a_wrong_distribution_fails(voice, tmp_path, monkeypatch):
    source, path, _ = voice
    net = schema.load(path)
    next(op for op in reversed(net.oplists) if op.type == "RandomNormal").main.high = 1.1
    schema.save(net, tmp_path / "wide.mnn")
    with pytest.raises(mnnconv.CheckError, match="'audio'"):
        mnnconv.verify(tmp_path / "wide.mnn", source, input=SPOKEN)
    monkeypatch.setattr(ops.Random, "eval", lambda op, shape: randn(distributions.SAMPLES) * np.float32(1.1))
    with pytest.raises(mnnconv.CheckError, match="are not normal in mnnconv"):
        mnnconv.verify(path, source, input=SPOKEN)


def test_noise_is_no_loss_of_quantization(tmp_path):
    text = """g (float[1,8,16,16] x) => (float[] y) {
        mean = Conv(x, w)
        noise = RandomNormalLike(mean)
        latent = Add(mean, noise)
        y = Conv(latent, w)
    }"""
    source, _ = converted(parse(text, w=randn(8, 8, 3, 3) / 8), tmp_path)
    np.save(tmp_path / "samples.npy", randn(12, 8, 16, 16))
    options = "--data", tmp_path / "samples.npy", "--min-sqnr", 25, "--verify"
    result = run("quantize", source, "-o", tmp_path / "q.mnn", *options)
    assert result.code == 0, result
    assert schema.read(tmp_path / "q.mnn").graph.draws


def test_the_noise_can_become_an_input(voice, tmp_path, caplog):
    mnnconv.convert(voice[0], tmp_path / "m.mnn")
    assert "--inputName jitter,noise" in caplog.text
    graph = translated(voice[0], inputs=["jitter", "noise"])
    assert not graph.draws
    assert [x.name for x in graph.inputs] == ["jitter", "noise", "tokens", "scales"]
