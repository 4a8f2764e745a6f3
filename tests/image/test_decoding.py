import numpy as np
import pytest
from PIL import Image

from mnnconv import InvalidModelError
from mnnconv.image import read

RAMP = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
RGB = np.stack([RAMP] * 3, -1)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "I;16"])
def test_every_mode_reads_as_rgb(tmp_path, mode):
    picture = Image.fromarray(RAMP.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(RAMP).convert(mode)
    picture.save(tmp_path / "a.png")
    np.testing.assert_array_equal(read(tmp_path / "a.png"), RGB)
    assert (read(tmp_path / "a.png", alpha=True)[..., 3] == 255).all()


def test_a_photo_taken_sideways_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(RGB).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read(tmp_path / "a.png"), np.rot90(RGB, -1))


@pytest.mark.parametrize("kept", [0, 4, 45])
def test_a_cut_file_is_one_clear_error(tmp_path, kept):
    path = tmp_path / "a.png"
    Image.fromarray(RGB).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InvalidModelError, match="as an image"):
        read(path)


@pytest.mark.parametrize("scale", [1 / 255, 1])
def test_floats_of_a_usual_range_keep_their_levels(tmp_path, scale):
    Image.fromarray(np.float32(RAMP * float(scale))).save(tmp_path / "a.tiff")
    np.testing.assert_array_equal(read(tmp_path / "a.tiff"), RGB)


@pytest.mark.parametrize(
    ("name", "levels", "words"),
    [
        ("12.png", RAMP.astype(np.uint16) << 4, "14 or fewer of its 16 bits"),
        ("14.tiff", RAMP.astype(np.uint16) << 6, "14 or fewer of its 16 bits"),
        ("wide.tiff", RAMP.astype(np.int32) << 16, "no usual range"),
        ("signed.tiff", np.float32(RAMP / 115 - 1), "span -1 to 1"),
        ("radiance.tiff", np.float32(RAMP / 23), "span 0 to 10"),
        ("nan.tiff", np.float32(RAMP * np.nan), "no usual range"),
    ],
)
def test_pixels_of_a_doubtful_range_are_refused(tmp_path, name, levels, words):
    Image.fromarray(levels).save(tmp_path / name)
    with pytest.raises(InvalidModelError, match=words):
        read(tmp_path / name)


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
def test_colours_of_16_bits_are_read_and_those_of_12_refused(tmp_path, name):
    cv2 = pytest.importorskip("cv2")
    cv2.imwrite(str(tmp_path / name), RGB.astype(np.uint16) * 257)
    np.testing.assert_array_equal(read(tmp_path / name), RGB)
    cv2.imwrite(str(tmp_path / name), RGB.astype(np.uint16) << 4)
    with pytest.raises(InvalidModelError, match="14 or fewer"):
        read(tmp_path / name)
