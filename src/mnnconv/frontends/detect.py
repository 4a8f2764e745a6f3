"""Which framework wrote a file, from its first bytes; and if none did, what the file is and what to do about it."""

from __future__ import annotations

import re
import struct
import zipfile
from pathlib import Path

from mnnconv.errors import InvalidModelError
from mnnconv.files import PathLike, decode_text, reading
from mnnconv.frontends.formats import EXPORT_FROM_PYTORCH, FORMATS, format_named

_SUFFIXES = {suffix: record.key for record in FORMATS.values() for suffix in record.suffixes}
_HEAD = 1 << 16

_UNPACK = "unpack it, and name the model inside"
_FREEZE = "export a SavedModel or a frozen graph, and convert that"

# Each row is a pattern for the start of a file, what the file then is, and what to do about it.
_FOREIGN_MODELS = [
    (rb"\x80[\x02-\x05][\x8a\x95c}(\]]", "a pickle, such as a PyTorch checkpoint", EXPORT_FROM_PYTORCH),
    (rb'....\0\0\0\0\{"', "a safetensors file, which has weights but no graph", EXPORT_FROM_PYTORCH),
    (rb"....ET\d\d", "an ExecuTorch program", EXPORT_FROM_PYTORCH),
    (rb"GGUF", "a GGUF file", "export the original model to ONNX, and convert that"),
    (rb"....ORTM", "in onnxruntime's own format", "convert the .onnx file that it was made from"),
]
_OTHER_FILES = [
    (rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|\x28\xb5\x2f\xfd|.{257}ustar", "an archive", _UNPACK),
    (rb"\x93NUMPY", "a NumPy array", "name the model here"),
    (rb"\x89PNG|\xff\xd8\xff", "an image", "name the model here"),
    (rb"\0+\Z", "filled with zeros, as an unfinished download can be", "download or export it again"),
]
_FOREIGN_TEXT_MODELS = [
    (r"(?s)\A<\?xml.*<net ", "an OpenVINO model", "convert the ONNX or TensorFlow model that it was made from"),
    (r"\A7767517\s", "an ncnn model", "convert the model that it was made from"),
    (r'(?s)\A\{.*"modelTopology"', "a TensorFlow.js model", "convert the SavedModel that it was made from"),
    (r'\A\{\s*("module": "keras|"class_name")', "a Keras description without weights", "name the .keras or .h5 file"),
    (r"\Air_version\s*:", "an ONNX model as text", "save it in binary with onnx.save"),
    (r"\Amodel_checkpoint_path\s*:", "a TensorFlow checkpoint", _FREEZE),
]
_OTHER_TEXTS = [
    (r"\Aversion https://git-lfs", "a Git LFS pointer", "run `git lfs pull` to fetch the model itself"),
    (r"\A/annex/objects/", "a git-annex pointer", "run `git annex get` to fetch the model itself"),
    (r"(?i)\A<(!doctype html|html|head|body|meta|!--)", "an HTML page", "download the file itself, by its raw link"),
    (r"\A<", "an XML or HTML document, such as a server's error page", "download the model again"),
]


class ForeignModelError(InvalidModelError):
    """The file holds a model or a part of one, but not in a form that can be read. `what` names the form."""

    what = ""


def detect(path: PathLike, claimed: str | None = None) -> str:
    """The framework of a model, as a key of `FORMATS`. What the user `claimed` must not contradict the content.

    Only the head of the file is read, so damage further on is for the frontend to find.
    """
    path = Path(path)
    claimed = format_named(claimed).key if claimed else None
    found = _of_folder(path) if path.is_dir() else _of_file(path)
    if found and claimed and found != claimed:
        raise InvalidModelError(
            f"{path} is in {FORMATS[found].title} format, not {FORMATS[claimed].title}; use -f {found}, or leave -f out"
        )
    framework = found or claimed or _SUFFIXES.get(path.suffix.lower())
    if framework is None:
        raise InvalidModelError(
            f"{path} does not look like an ONNX, PyTorch, TensorFlow, TFLite, Caffe or MNN model; "
            "if it is, say which with -f"
        )
    return framework


def _not_a_model(path: Path, what: str, cure: str) -> InvalidModelError:
    return InvalidModelError(f"{path} is not a model that can be read: it is {what}; {cure}")


def _foreign_model(path: Path, what: str, cure: str) -> ForeignModelError:
    error = ForeignModelError(str(_not_a_model(path, what, cure)))
    error.what = what
    return error


def _of_folder(path: Path) -> str:
    if any((path / name).exists() for name in ("saved_model.pb", "saved_model.pbtxt", "model.weights.h5")):
        return "TF"
    if (path / "checkpoint").exists():
        raise _not_a_model(path, "a TensorFlow checkpoint", _FREEZE)
    models = _models_among(sorted(file.name for file in path.glob("*")))
    cure = f"name a file, such as {path / models[0]}" if models else "name the model's file"
    raise _not_a_model(path, "a folder with no saved_model.pb", cure)


def _models_among(names: list[str]) -> list[str]:
    return [name for name in names if _SUFFIXES.get(Path(name).suffix.lower(), "JSON") != "JSON"]


def _of_file(path: Path) -> str | None:
    if path.exists() and not path.is_file():
        raise _not_a_model(path, "a pipe or a device", "save the model to a file first")
    with reading(path) as file:
        head = file.read(_HEAD)
    if not head:
        raise InvalidModelError(f"{path} is empty; download or export it again")
    if head.startswith(b"PK\x03\x04"):
        return _of_zip(path)
    if path.suffix in (".meta", ".index", ".ckpt") and not head.startswith(b"\x80"):
        raise _foreign_model(path, "part of a TensorFlow checkpoint", _FREEZE)
    if found := next((record.key for record in FORMATS.values() if record.matches(head)), None):
        return found
    if _is_flatbuffer(head) and not head[4:8].isalnum():  # MNN alone has no file identifier
        return "MNN"
    for table, failure in (_FOREIGN_MODELS, _foreign_model), (_OTHER_FILES, _not_a_model):
        for pattern, what, cure in table:
            if re.match(pattern, head, re.DOTALL):
                raise failure(path, what, cure)
    text = decode_text(head).strip()
    return None if re.search(r"[\x00-\x08\x0e-\x1a]", text) else _of_text(path, text, whole=len(head) < _HEAD)


def _is_flatbuffer(head: bytes) -> bool:
    """Whether the first word points at a table that has a plausible field list."""
    try:
        (root,) = struct.unpack_from("<I", head)
        fields = root - struct.unpack_from("<i", head, root)[0]
        (size,) = struct.unpack_from("<H", head, max(fields, 0))
    except struct.error:
        return False
    return root % 4 == 0 and fields >= 4 and size % 2 == 0 and 6 <= size <= 128


def _of_zip(path: Path) -> str:
    try:
        with reading(path) as file, zipfile.ZipFile(file) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise _not_a_model(path, "a zip archive that is damaged or cut short", "download it again") from None
    if "config.json" in names and any(name.startswith("model.weights.") for name in names):
        return "TF"
    if any(name.endswith(("/archive_format", "serialized_exported_program.json")) for name in names):
        return "TORCH"
    if any(name.endswith("constants.pkl") for name in names):
        raise _foreign_model(path, "a TorchScript module", EXPORT_FROM_PYTORCH)
    if any(name.endswith("data.pkl") for name in names):
        raise _foreign_model(path, "a PyTorch checkpoint", EXPORT_FROM_PYTORCH)
    models = _models_among(names)
    raise _not_a_model(path, "a zip archive", f"unpack it, and name {models[0]!r} from it" if models else _UNPACK)


def _of_text(path: Path, text: str, *, whole: bool) -> str | None:
    if text.startswith("{") and '"oplists"' in text:
        return "JSON"
    for table, failure in (_FOREIGN_TEXT_MODELS, _foreign_model), (_OTHER_TEXTS, _not_a_model):
        for pattern, what, cure in table:
            if re.search(pattern, text):
                raise failure(path, what, cure)
    if text.startswith("{") and (not whole or "oplists" in text):
        return "JSON"
    if re.search(r"(?m)^[ \t]*(node|meta_graphs|library)\s*:?\s*[{<]", text):
        return "TF"
    if re.search(r"\blayers?\s*:?\s*\{", text):
        if path.suffix.lower() == ".prototxt":
            return "CAFFE"
        raise _foreign_model(path, "a Caffe prototxt", "name the .caffemodel here, and this file with --prototxt")
    if text.isprintable() or "\ufffd" not in text:
        raise _not_a_model(path, f"text that begins {text[:60]!r}", "download or export the model again")
    return None
