import tracemalloc

import numpy as np
import pytest
from PIL import Image

from mnnconv.data.samples import find_samples
from mnnconv.errors import InvalidModelError, UsageError
from mnnconv.ir import F32, I64, U8, Graph, Type, Value
from mnnconv.quantize.settings import Images
from tests.support import randn
from tests.support.commands import save_testdir


@pytest.fixture
def find(tmp_path_factory):
    def run(path, *types, limit=None, **images):
        inputs = [Value(t if isinstance(t, Type) else Type(F32, t), name) for t, name in zip(types, "ab", strict=False)]
        return find_samples(path, Graph(inputs, {}), Images(**images), limit, tmp_path_factory.mktemp("scratch"))

    return run


def firsts(found):
    return [sample.read()[0] for sample in found.samples]


def test_a_folder_as_people_keep_it(tmp_path, find, caplog):
    (tmp_path / "猫 1" / ".thumbnails").mkdir(parents=True)
    (tmp_path / "猫 1" / "loop").symlink_to(tmp_path)
    Image.new("RGB", (9, 7), (10, 20, 30)).save(tmp_path / "a.PNG")
    Image.new("L", (4, 4), 50).save(tmp_path / "b.jpeg")
    Image.new("RGBA", (4, 9), (1, 2, 3, 4)).save(tmp_path / "猫 1" / "c", "PNG")
    Image.new("RGB", (4, 4)).save(tmp_path / "猫 1" / ".thumbnails" / "d.png")
    (tmp_path / "labels.txt").write_text("cat")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.PNG").read_bytes()[:45])
    found = find(tmp_path, (1, 3, 2, 5), mean=(1,), scale=(2,))
    assert [x[0, :, 0, 0].tolist() for x in firsts(found)] == [[18, 38, 58], [98] * 3, [0, 2, 4]]
    assert found.skipped == 2
    assert "skipped 2 stray" in caplog.text


@pytest.mark.parametrize(
    ("photos", "stray", "options", "pictures"),
    [
        (3, np.arange(3), {}, True),
        (3, randn(1, 3, 4, 4), {}, True),
        (12, randn(50, 3, 4, 4), {"mean": (0,)}, True),
        (2, randn(50, 3, 4, 4), {"mean": (0,)}, False),
    ],
)
def test_a_stray_file_does_not_displace_the_data(tmp_path, find, photos, stray, options, pictures):
    for number in range(photos):
        Image.new("RGB", (4, 4), number).save(tmp_path / f"{number}.png")
    np.save(tmp_path / "stray.npy", stray)
    found = find(tmp_path, (1, 3, 4, 4), **options)
    expected = (True, photos, 1) if pictures else (False, len(stray), photos)
    assert (found.pictures, len(found.samples), found.skipped) == expected


def test_an_image_is_turned_upright_and_cropped(tmp_path, find):
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = np.arange(32, dtype=np.uint8).reshape(4, 8)
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    (x,) = firsts(find(tmp_path, (1, 4, 2, 1), crop=(0.5, 0.5)))
    np.testing.assert_allclose(x[0, :, :, 0], np.rot90(pixels, -1)[2:6, 1:3], rtol=1e-6)


@pytest.mark.parametrize(
    ("declared", "options", "shape", "pixel"),
    [
        ((None, 6, 5, 3), {"format": "bgr"}, (1, 6, 5, 3), 30),
        ((2, 3, None, None), {"size": (6, 5)}, (2, 3, 6, 5), 10),
        ((6, 5, 3), {}, (6, 5, 3), 10),
        (Type(U8, (1, 6, 5, 3)), {}, (1, 6, 5, 3), 10),
    ],
)
def test_images_take_the_inputs_form(tmp_path, find, declared, options, shape, pixel):
    Image.new("RGB", (9, 7), (10, 20, 30)).save(tmp_path / "a.png")
    (x,) = firsts(find(tmp_path, declared, **options))
    assert (x.shape, x.flat[0]) == (shape, pixel)


@pytest.mark.parametrize(
    ("types", "options", "words"),
    [
        ([(1, 3, None, None)], {}, "--size"),
        ([(1, 3, 8, 8)], {"size": (4, 4)}, "cannot be 4 by 4"),
        ([(1, 3, 8, 8)], {"format": "grey"}, "no room for grey"),
        ([(1, 3, 8, 8)], {"mean": (1, 2)}, "each of the 3 channels"),
        ([(1, 40)], {}, "no image"),
        ([(1, 3, 8, 8), (1,)], {}, "'a', 'b'"),
    ],
)
def test_images_that_do_not_fit(tmp_path, find, types, options, words):
    Image.new("RGB", (9, 7)).save(tmp_path / "a.png")
    with pytest.raises(UsageError, match=words):
        find(tmp_path, *types, **options)


@pytest.mark.parametrize(
    ("declared", "stored", "shapes"),
    [
        ((1, 4), (3, 4), [(1, 4)] * 3),
        ((1, 4), (3, 1, 4), [(1, 4)] * 3),
        ((None, None), (3, 4), [(1, 4)] * 3),
        ((2, 4), (5, 4), [(2, 4)] * 2),
        ((1, 4), (4,), [(1, 4)]),
        ((4,), (4,), [(4,)]),
    ],
)
def test_an_array_is_cut_into_samples(tmp_path, find, declared, stored, shapes):
    array = randn(*stored)
    np.save(tmp_path / "x.npy", np.asfortranarray(array, ">f8"))
    samples = firsts(find(tmp_path / "x.npy", declared))
    assert [x.shape for x in samples] == shapes
    np.testing.assert_array_equal(np.ravel(samples), array.ravel()[: np.size(samples)])


def test_several_inputs_by_name(tmp_path, find):
    np.savez_compressed(tmp_path / "x.npz", b=np.int32(7), a=randn(10, 4), labels=np.arange(10))
    found = find(tmp_path, (1, 4), Type(I64, ()), limit=2)
    (a, b), (later, _) = (sample.read() for sample in found.samples)
    np.testing.assert_array_equal([a[0], later[0]], randn(10, 4)[[2, 7]])
    assert (b.dtype, b.item()) == (I64, 7)


def test_stocks_sequence_folders(tmp_path, find):
    for length in (2, 3):
        save_testdir(tmp_path / str(length), {"a": randn(1, length)}, {})
    samples = firsts(find(tmp_path, (1, None)))
    for length, x in zip((2, 3), samples, strict=True):
        np.testing.assert_array_equal(x, randn(1, length))


def test_memory_does_not_grow_with_the_samples(tmp_path, find):
    np.savez_compressed(tmp_path / "x.npz", np.zeros((200, 25_000), F32))
    tracemalloc.start()
    try:
        assert sum(sample.read()[0].nbytes for sample in find(tmp_path, (1, 25_000)).samples) == 20e6
        assert tracemalloc.get_traced_memory()[1] < 2e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("arrays", "error", "words"),
    [
        ({"a": randn(3, 5), "b": randn(3, 2)}, UsageError, r"\[3,5\] holds no samples of 'a', \[1,4\]"),
        ({"a": randn(3, 4), "b": randn(2, 2)}, UsageError, "3 of 'a', 2 of 'b'"),
        ({"a": randn(3, 4), "c": randn(3, 2)}, UsageError, "holds 'a', 'c', but the model takes 'a', 'b'"),
        ({"a": randn(0, 1, 4), "b": randn(0, 1, 2)}, UsageError, "holds no samples"),
        ({"a": randn(3, 4) * np.inf, "b": randn(3, 2)}, UsageError, "sample 0 holds NaN or infinity"),
        ({"a": np.full((3, 4), "x"), "b": randn(3, 2)}, UsageError, "must be float32"),
        ({"a": np.full((3, 4), None), "b": randn(3, 2)}, InvalidModelError, "Python objects"),
    ],
)
def test_arrays_that_do_not_fit(tmp_path, find, arrays, error, words):
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(error, match=words):
        firsts(find(tmp_path, (1, 4), (1, 2)))


def test_no_data(tmp_path, find):
    with pytest.raises(UsageError, match="no images and no"):
        find(tmp_path, (1, 4))
    with pytest.raises(InvalidModelError, match="no such file"):
        find(tmp_path / "missing", (1, 4))
    np.save(file := tmp_path / "x.npy", randn(9, 4))
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(InvalidModelError, match="cut short"):
        find(tmp_path, (1, 4))
