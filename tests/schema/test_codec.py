"""The reader of tables, on buffers that the FlatBuffers library built and on ones with a single fault."""

import struct

import flatbuffers
import numpy as np
import pytest

from mnnconv.errors import InvalidModelError
from mnnconv.schema import codec
from mnnconv.schema import tables as t
from mnnconv.schema.tables.base import Unlisted


def decoded(table):
    return codec.decode_table(bytes(codec.encode(table)), type(table))


def by_hand(places, body):
    """A root table whose fields lie at `places`. `body` starts at place 4, and at byte 24 of the buffer."""
    vtable = struct.pack("<8H", 4 + 2 * len(places), 0, *places, *[0] * (6 - len(places)))
    return struct.pack("<I", 20) + vtable + struct.pack("<i", 16) + body


def test_each_kind_of_field_reads_back():
    blob = t.Blob(dims=[-(1 << 31), 3], dataFormat="NHWC", strings=["", "名\0"], external=[-(1 << 62)])
    attribute = decoded(t.Attribute(i=-7, b=True, f=0.1, key="k", type="99", tensor=blob))
    assert vars(attribute.tensor) == vars(blob)
    expected = {"i": -7, "b": True, "f": float(np.float32(0.1)), "key": "k", "type": "99", "tensor": attribute.tensor}
    assert vars(attribute) == expected


def test_an_array_is_a_view_that_outlives_the_reader():
    array = decoded(t.Blob(int64s=np.array([1, -(1 << 40)]))).int64s
    assert (array.tolist(), array.dtype, array.flags.owndata) == ([1, -(1 << 40)], np.int64, False)


def test_a_union_holds_its_table_or_a_stand_in():
    assert decoded(t.Op(main=t.Axis(axis=2))).main.axis == 2
    unknown = codec.decode_table(by_hand([0, 8, 4], struct.pack("<II", 0, 255)), t.Op).main
    assert (type(unknown), unknown.tag) == (Unlisted, "255")
    assert codec.decode_table(by_hand([0, 0, 4], bytes(4)), t.Op).main is None


@pytest.mark.parametrize(
    ("root", "data", "message"),
    [
        (t.View, b"", "outside"),
        (t.View, struct.pack("<Ii", 4, 8), "outside"),  # a vtable before the start
        (t.View, by_hand([4], bytes(3)), "outside"),
        (t.View, by_hand([0, 4], struct.pack("<I", 0xFFFFFFFF)), "outside"),
        (t.View, by_hand([0, 4], struct.pack("<III", 4, 0x40000001, 0)), "outside"),  # its bytes wrap in 32 bits
        (t.View, by_hand([4, 6], bytes(8)), "fields of a table overlap"),
        (t.View, by_hand([0, 4], struct.pack("<I", 5) + bytes(8)), "misaligned"),
        (t.Attribute, by_hand([4], struct.pack("<II2s", 4, 2, b"ab")), "no end"),
        (t.Attribute, by_hand([4], struct.pack("<II3s", 4, 2, b"abc")), "no end"),
    ],
)
def test_a_fault_is_named(root, data, message):
    with pytest.raises(InvalidModelError, match=message):
        codec.decode_table(data, root)


def test_shared_targets_cannot_multiply_the_data():
    builder = flatbuffers.Builder()
    text = builder.CreateString("x" * 1000)
    builder.StartVector(4, 10, 4)
    for _ in range(10):
        builder.PrependUOffsetTRelative(text)
    texts = builder.EndVector()
    builder.StartObject(4)
    builder.PrependUOffsetTRelativeSlot(3, texts, 0)
    builder.Finish(builder.EndObject())
    with pytest.raises(InvalidModelError, match="overlap"):
        codec.decode_table(bytes(builder.Output()), t.SubGraphProto)


def test_tables_are_limited_in_depth_and_number(monkeypatch):
    nested = t.Attribute()
    for _ in range(codec.MAX_DEPTH // 2):
        nested = t.Attribute(func=t.NamedAttrList(attr=[nested]))
    assert decoded(nested).func
    with pytest.raises(InvalidModelError, match="nested too deeply"):
        decoded(t.NamedAttrList(attr=[nested]))
    data = codec.encode(t.Net(oplists=[t.Op()] * 3))
    monkeypatch.setattr(codec, "MAX_TABLES", 3)
    with pytest.raises(InvalidModelError, match="too many"):
        codec.decode(data)
