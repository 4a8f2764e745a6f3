import pytest

from mnnconv import InvalidModelError, files


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(encoding, newline):
    text = 'name: "模型"\nlayer {}\n'
    assert files.decode_text(text.replace("\n", newline).encode(encoding)) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("背景\n猫\n狗\n金鱼\n大白鲨\n", "gbk"),
        ("ねこ\nいぬ\n金魚\n", "shift_jis"),
        ("\n".join(["кошка", "лошадь", "птица"]), "cp1251"),
        ('# modèle réglé\nsource = "café.onnx"\n', "cp1252"),
        ("20°C\n✓\na→b\n", "utf-8"),
        ("0.5\n" * 100_000 + "猫", "utf-8"),
        ("", "utf-8"),
    ],
    ids=lambda value: value[:8],
)
def test_text_is_read_in_the_encoding_that_it_was_saved_in(text, encoding):
    assert files.decode_text(text.encode(encoding)) == text


def test_linked_folders_are_listed_once_and_hidden_files_not_at_all(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "elsewhere").mkdir()
    for name in "data/a", "data/.hidden", "elsewhere/b":
        (tmp_path / name).touch()
    (tmp_path / "data/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    assert files.files_under(tmp_path / "data") == [tmp_path / "data/a", tmp_path / "data/link/b"]


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError(28, "No space left on device")])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, failure):
    path = tmp_path / "model.mnn"
    path.write_bytes(b"old")

    def write():
        with files.writing(path) as file:
            file.write(b"half")
            raise failure

    with pytest.raises((KeyboardInterrupt, InvalidModelError)):
        write()
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("model.mnn", b"old")]


def test_writing_goes_through_a_link_and_keeps_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_bytes(b"old")
    real.chmod(0o640)
    link.symlink_to(real)
    with files.writing(link) as file:
        file.write(b"new")
    assert (link.is_symlink(), real.read_bytes(), real.stat().st_mode & 0o777) == (True, b"new", 0o640)


def test_a_folder_is_neither_read_nor_replaced(tmp_path):
    with pytest.raises(InvalidModelError, match="cannot read"):
        files.read_bytes(tmp_path)
    with pytest.raises(InvalidModelError, match="not a regular file"), files.writing(tmp_path):
        pass
