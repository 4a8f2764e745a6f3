import numpy as np
import pytest
from PIL import Image

from mnnconv.data.preprocessing import Images
from mnnconv.data.screening import representative_samples
from mnnconv.errors import UsageError
from mnnconv.ir import F32, I64, U8, Graph, Type, Value
from tests.support import randn

PHOTOS = np.random.default_rng(0).integers(256, size=(20, 16, 16, 3), dtype=np.uint8)
IMAGE = Type(F32, (1, 16, 16, 3))
STATED = Images(mean=(127.5,), scale=(1 / 127.5,))


@pytest.fixture
def screen(tmp_path):
    def screened(data, declared=IMAGE, images=None):
        """With `images`, the data are saved as PNG files."""
        folder = tmp_path / "data"
        folder.mkdir()
        if images is None:
            np.save(folder / "x.npy", data)
        else:
            for number, pixels in enumerate(data):
                Image.fromarray(pixels).save(folder / f"{number}.png")
        graph = Graph([Value(declared, "x")], {})
        return representative_samples(folder, graph, images or Images(), None, tmp_path).samples

    return screened


def test_images_need_their_preprocessing(screen):
    with pytest.raises(UsageError, match="--mean 0 --std 1 if 'x' takes pixels from 0 to 255"):
        screen(PHOTOS, images=Images(format="bgr"))


@pytest.mark.parametrize(
    ("declared", "images"),
    [(IMAGE, Images(mean=(0,), scale=(1,))), (IMAGE, Images(scale=(1 / 255,))), (Type(U8, IMAGE.shape), Images())],
)
def test_stated_preprocessing_or_an_8_bit_input_is_enough(screen, declared, images):
    assert len(screen(PHOTOS, declared, images)) == 20


ONE_SCENE = np.uint8(np.clip(PHOTOS[:1] + np.int16(PHOTOS % 3), 0, 255))
COLOURS = np.broadcast_to(PHOTOS[:, :1, :1], PHOTOS.shape)
USELESS = {
    "black": (PHOTOS * 0, "20 are constant"),
    "flat colours": (COLOURS, "20 are constant"),
    "copies": (PHOTOS[[0, 1] * 10], "18 repeat another"),
    "mostly black": (np.concatenate([PHOTOS[:3], PHOTOS * 0]), "20 are constant"),
    "one scene": (ONE_SCENE, "repeat one image"),
    "dark": (PHOTOS // 16, "sliver of their range"),
}


@pytest.mark.parametrize("form", ["files", "floats", "bytes"])
@pytest.mark.parametrize("case", USELESS)
def test_images_that_cannot_calibrate_are_refused(screen, case, form):
    pixels, words = USELESS[case]
    arguments = {
        "files": (pixels, IMAGE, STATED),
        "floats": (np.float32(pixels / 127.5 - 1), IMAGE),
        "bytes": (pixels, Type(U8, IMAGE.shape)),
    }
    with pytest.raises(UsageError, match=words):
        screen(*arguments[form])


@pytest.mark.parametrize(
    ("data", "words"),
    [(np.zeros((20, 64), F32), "20 are constant"), (randn(1, 4).repeat(20, 0), "19 repeat another")],
)
def test_vectors_that_cannot_calibrate_are_refused(screen, data, words):
    with pytest.raises(UsageError, match=words):
        screen(data, Type(F32, (1, data.shape[1])))


def test_a_few_copies_and_blanks_are_left_out(screen, caplog):
    assert len(screen(np.concatenate([PHOTOS, PHOTOS, PHOTOS[:2] * 0]), images=STATED)) == 20
    assert "2 are constant and 20 repeat another, and are left out" in caplog.text


@pytest.mark.parametrize(
    ("data", "declared"),
    [
        (randn(20, 1), Type(F32, (1, 1))),
        (randn(20, 32) + 300, Type(F32, (1, 32))),  # temperatures
        (np.int64(PHOTOS[:, 0, :, 0]) + 30_000, Type(I64, (1, 16))),
        (np.float32(PHOTOS * (PHOTOS > 250)), IMAGE),  # stars
        (np.float32(PHOTOS[:1]), IMAGE),
    ],
)
def test_unusual_data_that_can_calibrate_are_kept(screen, data, declared):
    assert len(screen(data, declared)) == len(data)
