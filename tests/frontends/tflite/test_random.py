import mnnconv
from tests.frontends.tflite.nets import Net, litert, options, x
from tests.support import assert_same_distribution, stock


def test_random_ops(tmp_path):
    net, seeds = Net(), options("Random", seed=3, seed2=4)
    shape = net.op("SHAPE", x(200, 50), opts=options("Shape", outType=2), out="int32")
    net.gives(
        net.op("RANDOM_UNIFORM", shape, opts=seeds),
        net.op("RANDOM_STANDARD_NORMAL", [3, 4000], opts=options("Random")),
        net.op("MULTINOMIAL", x(2, 5), 8000, opts=seeds, out="int64"),
    )
    source = net.save(tmp_path)
    path = mnnconv.convert(source, tmp_path / "m.mnn", verify=True).path
    for results in (mnnconv.Session(path).run(net.feeds), stock().run(path, net.feeds)):
        for name, expected in litert(net, net.feeds).items():
            assert_same_distribution(results[name], expected, name)
