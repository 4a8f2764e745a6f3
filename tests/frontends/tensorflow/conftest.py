import pytest

from tests.frontends.tensorflow.nets import Net, v1


@pytest.fixture
def static(tmp_path):
    net = Net(tmp_path)
    with net.graph.as_default():
        yield net


@pytest.fixture(params=["static", "dynamic"])
def net(request, static):
    static.dynamic = request.param == "dynamic"
    return static


@pytest.fixture(params=["tf1", "tf2"])
def flow(request, static):
    """A net whose loops, conditionals and tensor arrays take the form of one version of TensorFlow."""
    if request.param == "tf1":
        v1.disable_control_flow_v2()
    yield static
    v1.enable_control_flow_v2()
