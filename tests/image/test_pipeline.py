import cv2
import numpy as np
import pytest

from mnnconv import UsageError
from mnnconv.image import transform
from mnnconv.kernels import calls

FILTERS = {"bilinear": cv2.INTER_LINEAR, "nearest": cv2.INTER_NEAREST}
SHAPES = {"rgb": (3,), "bgr": (3,), "rgba": (4,), "bgra": (4,), "grey": ()}


@pytest.fixture(autouse=True, params=[isa for _, isa in calls.usable_sets("image")])
def isa(request, monkeypatch):
    monkeypatch.setenv("MNNCONV_ISA", request.param)


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def levels(pixels, **options):
    return transform(pixels, layout="nhwc", dtype=np.uint8, **options)


def assert_within_one_level(ours, opencv):
    assert ours.size == opencv.size
    assert np.abs(ours.reshape(opencv.shape).astype(float) - opencv).max() <= 1


def converted(pixels, source, target):
    source, target = (name.upper().replace("GREY", "GRAY") for name in (source, target))
    code = f"YUV2{target}_{source}" if source.startswith("NV") else f"{source}2{target}"
    return pixels if source == target else cv2.cvtColor(pixels, getattr(cv2, f"COLOR_{code}"))


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("source", ["rgb", "rgba", "grey"])
@pytest.mark.parametrize(
    ("before", "after"), [((37, 53), (17, 19)), ((5, 7), (33, 47)), ((1, 1), (3, 2)), ((60, 90), (2, 131))]
)
def test_resizing(filter, source, before, after):
    pixels = noise(*before, *SHAPES[source])
    expected = cv2.resize(pixels, after[::-1], interpolation=FILTERS[filter])
    assert_within_one_level(levels(pixels, source=source, size=after, filter=filter), expected)


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize(("angle", "zoom"), [(30, 1.0), (-100, 0.6), (7, 2.3)])
def test_warping_a_crop(filter, angle, zoom):
    pixels, matrix = noise(40, 50, 3), cv2.getRotationMatrix2D((20.3, 14.1), angle, zoom)
    expected = cv2.warpAffine(pixels[3:33, 5:46].copy(), matrix, (45, 35), flags=FILTERS[filter])
    assert_within_one_level(levels(pixels, crop=(5, 3, 41, 30), warp=matrix, size=(35, 45), filter=filter), expected)


@pytest.mark.parametrize("source", [*SHAPES, "nv12", "nv21"])
@pytest.mark.parametrize("target", SHAPES)
def test_colour_conversion(source, target):
    pixels = noise(18, 22, *SHAPES.get(source, ()))
    assert_within_one_level(levels(pixels, source=source, target=target), converted(pixels, source, target))


def test_conversion_to_and_between_camera_formats():
    pixels = noise(12, 22, 3)
    luma, chroma = np.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2YUV_I420), [12])
    nv12, nv21 = (np.vstack([luma, chroma.reshape(2, -1)[::order].T.reshape(6, 22)]) for order in (1, -1))
    assert_within_one_level(levels(pixels, target="nv12"), nv12)
    np.testing.assert_array_equal(levels(nv12, source="nv12", target="nv21"), nv21)


@pytest.mark.parametrize("source", ["bgr", "nv21"])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_everything_in_one_pass(source, layout):
    pixels, mean, scale = noise(90, 70, *SHAPES.get(source, ())), (124, 116, 104), (0.017, 0.018, 0.019)
    result = transform(
        pixels, source=source, target="rgb", crop=(3, 5, 60, 51), size=(23, 35), mean=mean, scale=scale, layout=layout
    )
    assert (result.dtype, result.shape) == (np.float32, (1, 3, 23, 35) if layout == "nchw" else (1, 23, 35, 3))
    result = result.transpose(0, 2, 3, 1) if layout == "nchw" else result
    cropped = converted(pixels, source, "rgb")[5:56, 3:63].astype(np.float32)
    assert_within_one_level(result / scale + mean, cv2.resize(cropped, (35, 23)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "rgba"}, "is no rgba image"),
        ({"source": "hsv"}, "source must be one of"),
        ({"crop": (4, 0, 5, 5)}, "inside the 8x6 image"),
        ({"size": (0, 4)}, "positive"),
        ({"warp": np.zeros((2, 3))}, "cannot be inverted"),
        ({"mean": (1, 2)}, "or 3 for rgb"),
        ({"target": "nv12", "size": (3, 4)}, "even"),
    ],
)
def test_wrong_options_are_explained(options, message):
    with pytest.raises(UsageError, match=message):
        transform(noise(6, 8, 3), **options)
