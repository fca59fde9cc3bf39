"""The one reader for text that people write: architectures, settings and tables."""

import codecs
from pathlib import Path

from ogl_ext.errors import InputError

MAX_TEXT_BYTES = 64 * 2**20

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | Path) -> str:
    """The file's text with plain newlines, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    try:
        with Path(path).open("rb") as file:
            raw = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    if len(raw) > MAX_TEXT_BYTES:
        raise InputError(
            f"{path}: larger than {MAX_TEXT_BYTES >> 20} MiB, the limit for a text file. "
            "Check that this is the file you meant."
        )
    text = _decode(raw)
    if text is None or "\0" in text:
        raise InputError(f"{path}: not a text file. Save it as plain text in UTF-8.")
    # A trailing Ctrl-Z is the end-of-file mark of DOS tools.
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _decode(raw: bytes) -> str | None:
    encodings = [encoding for mark, encoding in _MARKS if raw.startswith(mark)][:1]
    if not encodings and b"\0" in raw[:2]:
        encodings = ["utf-16-be" if raw[0] == 0 else "utf-16-le"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        try:
            return raw.decode(encoding)
        except UnicodeDecodeError:
            continue
    return None
