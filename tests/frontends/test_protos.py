import pytest

from mnnconv.errors import InvalidModelError
from mnnconv.frontends.protos import Messages

DESCRIPTION = """
enum Kind { PLAIN = 0; FANCY = 1; }
message Item {
  string name = 1;  // a comment; with a semicolon
  Kind kind = 2;
  repeated int32 sizes = 3;
  map<string, Item> named_parts = 4;
  oneof value { int64 i = 5; bytes s = 6; }
}
"""
ITEMS = Messages(DESCRIPTION, proto3=True)


@pytest.mark.parametrize("proto3", [False, True])
def test_text_and_binary_give_the_same_message(tmp_path, proto3):
    messages = Messages(DESCRIPTION, proto3=proto3)
    text = 'name: "a" kind: FANCY sizes: [1, 2] other { x: 1 } named_parts { key: "b" value { i: 0 } }'
    (tmp_path / "text").write_text(text, encoding="utf-16")
    item = messages.read_text("Item", tmp_path / "text")
    assert (item.name, item.kind, item.sizes) == ("a", 1, [1, 2])
    assert item.named_parts["b"].WhichOneof("value") == "i"
    (tmp_path / "binary").write_bytes(item.SerializeToString())
    assert messages.read_binary("Item", tmp_path / "binary") == item


def test_numbers_are_read_packed_or_not(tmp_path):
    (tmp_path / "binary").write_bytes(bytes([0x18, 7, 0x1A, 2, 8, 9]))
    assert ITEMS.read_binary("Item", tmp_path / "binary").sizes == [7, 8, 9]


def test_defaults_stand_for_absent_fields():
    item = Messages('message Item { float eps = 1 [default = 0.5]; string name = 2 [default = "x"]; }')["Item"]()
    assert (item.eps, item.name, item.HasField("eps")) == (0.5, "x", False)


def test_a_file_cut_short_is_invalid(tmp_path):
    (tmp_path / "binary").write_bytes(ITEMS["Item"](name="abcdef").SerializeToString()[:-2])
    with pytest.raises(InvalidModelError, match="binary is damaged or cut short"):
        ITEMS.read_binary("Item", tmp_path / "binary")


def test_bad_text_is_one_short_line_with_its_place(tmp_path):
    (tmp_path / "text").write_text(f'name: "a"\nname: "{"x" * 9999}" sizes: big')
    with pytest.raises(InvalidModelError, match=r"text Item: line 2: .{0,40}big$"):
        ITEMS.read_text("Item", tmp_path / "text")


@pytest.mark.parametrize("description", ["message Item { int32 x; }", "mesage Item { int32 x = 1; }"])
def test_a_slip_in_a_description_is_not_skipped(description):
    with pytest.raises(ValueError, match="not a"):
        Messages(description)["Item"]
