import numpy as np
import pytest

from mnnconv import Session, convert
from tests.support.commands import mnnconv, save_net, save_testdir

ROWS, COLUMNS = np.mgrid[:20, :24]
PICTURE = np.float32([[np.sin(ROWS / 5) * 99 + 120, COLUMNS * 9, 250 - ROWS * 4 - COLUMNS]])
INTERLEAVED = PICTURE.transpose(0, 2, 3, 1).reshape(PICTURE.shape)


@pytest.fixture
def model(tmp_path):
    return convert(save_net(tmp_path / "net.onnx"), tmp_path / "net.mnn").path


def hints(model, image, outputs):
    folder = save_testdir(model.with_name("case"), {"image": image}, outputs)
    return mnnconv("verify", model, "--testdir", folder, "--json").json["hints"]


@pytest.mark.parametrize(
    ("given", "meant", "cure"),
    [
        (PICTURE[:, ::-1], PICTURE, "swapped between RGB and BGR"),
        (PICTURE, PICTURE / 255, "divided by 255"),
        (PICTURE[:, ::-1], PICTURE / 127.5 - 1, "swapped between RGB and BGR, and mapped from [0, 255] to [-1, 1]"),
        (INTERLEAVED, PICTURE, "read in N,H,W,C order and transposed to N,C,H,W"),
    ],
)
def test_a_mistake_in_preprocessing_is_named(model, given, meant, cure):
    expected = Session(model).run({"image": meant})
    assert hints(model, given, expected)[-1] == f"the outputs are right if input 'image' is first {cure}"


def test_an_output_in_another_layout_is_named(model):
    features = Session(model).run({"image": PICTURE})["features"].transpose(0, 2, 3, 1)
    assert hints(model, PICTURE, {"features": features}) == [
        "output 'features' is right if it is transposed by (0, 2, 3, 1)"
    ]


def test_other_numbers_get_no_hint(model):
    assert hints(model, PICTURE, Session(model).run({"image": PICTURE + 50})) == []


@pytest.mark.parametrize(("image", "hinted"), [(PICTURE, False), (INTERLEAVED, True)])
def test_a_reshaped_picture_is_noticed_though_both_sides_agree(model, image, hinted):
    np.save(path := model.with_name("image.npy"), image / 255)
    ran = mnnconv("verify", model, "--against", model.with_suffix(".onnx"), "--input", path)
    assert (ran.code, "looks like a picture in N,H,W,C order" in ran.out) == (0, hinted)
