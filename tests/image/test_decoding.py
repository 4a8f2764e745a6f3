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
