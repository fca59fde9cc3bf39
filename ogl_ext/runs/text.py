"""The one reader for text that people write: architectures, settings and tables."""

import math
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from ogl_ext.errors import InputError

MAX_TEXT_BYTES = 64 * 2**20

_UNMARKED_UTF16 = ["utf_16_le", "utf_16_be"]
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252", *_UNMARKED_UTF16]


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
    ruled_out = [] if b"\0" in raw else _UNMARKED_UTF16
    matches = from_bytes(raw, cp_isolation=_ENCODINGS, cp_exclusion=ruled_out, threshold=math.inf)
    if not matches or "\0" in (text := str(min(matches, key=_implausibility))):
        raise InputError(f"{path}: not a text file. Save it as plain text in UTF-8.")
    # A trailing Ctrl-Z is the end-of-file mark of DOS tools.
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _implausibility(match: CharsetMatch) -> tuple[bool, int, int]:
    """The library ranks readings as prose, which architectures and tables are not."""
    text = str(match)
    rank = min(map(_ENCODINGS.index, match.could_be_from_charset))
    return "\0" in text, -len(text.encode("ascii", "ignore")), rank
