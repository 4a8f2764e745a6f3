import pytest

from mnnconv.errors import InvalidModelError, UsageError
from mnnconv.pipeline import settings


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (settings.size, "1500", 1500),
        (settings.size, "4.5 MB", 4_500_000),
        (settings.size, "2KiB", 2048),
        (settings.duration, "20", 0.02),
        (settings.duration, "0.5s", 0.5),
        (settings.shapes, "x:1,224,224,3", {"x": (1, 224, 224, 3)}),
        (settings.shapes, "input:0:1x3", {"input:0": (1, 3)}),
        (settings.shapes, "a:1,2,b:-1,?", {"a": (1, 2), "b": (None, None)}),
        (settings.shapes, "a:1,2;948:3;rate:", {"a": (1, 2), "948": (3,), "rate": ()}),
        (settings.shapes, "a=[1, 2] b=[3]", {"a": (1, 2), "b": (3,)}),
        (settings.shapes, "layer 1:4", {"layer 1": (4,)}),
        (settings.shapes, "1,3", {"": (1, 3)}),
        (settings.value_range, "-1,1", ("", (-1, 1))),
        (settings.value_range, "x:0:5", ("x:0", (5, 5))),
    ],
)
def test_what_people_write(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (settings.size, "5 parsecs"),
        (settings.size, "0"),
        (settings.duration, "-1"),
        (settings.limit, "-1"),
        (settings.limit, "inf"),
        (settings.shapes, "x:1,,2"),
        (settings.shapes, "x:-2"),
        (settings.shapes, "x:4294967296"),
        (settings.value_range, "2,1"),
    ],
)
def test_nonsense_is_refused(parse, text):
    with pytest.raises(UsageError):
        parse(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("input_names = a", "no line `input_dims"),
        ("input_size = 2\ninput_names = a\ninput_dims = 1x2", "must agree"),
        ("input_names = a,b\ninput_dims = 1x2", "must agree"),
    ],
)
def test_a_wrong_input_config(tmp_path, text, words):
    (tmp_path / "config.txt").write_text(text)
    with pytest.raises(InvalidModelError, match=words):
        settings.input_config(tmp_path / "config.txt")
