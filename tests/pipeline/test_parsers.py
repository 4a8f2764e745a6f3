import pytest

from mnnconv.errors import InvalidModelError, UsageError
from mnnconv.pipeline.options import parsers


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parsers.size, "1500", 1500),
        (parsers.size, "4.5 MB", 4_500_000),
        (parsers.size, "2KiB", 2048),
        (parsers.duration, "20", 0.02),
        (parsers.duration, "0.5s", 0.5),
        (parsers.shapes, "x:1,224,224,3", {"x": (1, 224, 224, 3)}),
        (parsers.shapes, "input:0:1x3", {"input:0": (1, 3)}),
        (parsers.shapes, "a:1,2,b:-1,?", {"a": (1, 2), "b": (None, None)}),
        (parsers.shapes, "a:1,2;948:3;rate:", {"a": (1, 2), "948": (3,), "rate": ()}),
        (parsers.shapes, "a=[1, 2] b=[3]", {"a": (1, 2), "b": (3,)}),
        (parsers.shapes, "layer 1:4", {"layer 1": (4,)}),
        (parsers.shapes, "1,3", {"": (1, 3)}),
        (parsers.value_range, "-1,1", ("", (-1, 1))),
        (parsers.value_range, "x:0:5", ("x:0", (5, 5))),
    ],
)
def test_what_people_write(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (parsers.size, "5 parsecs"),
        (parsers.size, "0"),
        (parsers.duration, "-1"),
        (parsers.limit, "-1"),
        (parsers.limit, "inf"),
        (parsers.shapes, "x:1,,2"),
        (parsers.shapes, "x:-2"),
        (parsers.shapes, "x:4294967296"),
        (parsers.value_range, "2,1"),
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
        parsers.input_config(tmp_path / "config.txt")
