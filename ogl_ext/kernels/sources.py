"""The fingerprint that ties a binary to its sources. setup.py runs this file on its own."""

import hashlib
from pathlib import Path

# An installed package has no sources, so the build leaves their hash beside this file.
RECORD_NAME = "source_hash.txt"
# A build without a compiler leaves this file, which says why, in place of the binary.
UNBUILT_NAME = "_ogl_unbuilt.txt"
_SUFFIXES = {".h", ".cpp", ".cu", ".cuh"}


def source_hash(root: Path) -> str:
    """Hash every file of the checkout at `root` that the binary is built from."""
    sources = [path for path in (root / "csrc").rglob("[!.]*") if path.suffix in _SUFFIXES]
    digest = hashlib.sha256()
    for path in sorted([root / "CMakeLists.txt", *sources], key=Path.as_posix):
        digest.update(path.relative_to(root).as_posix().encode() + b"\0")
        digest.update(path.read_bytes().replace(b"\r\n", b"\n") + b"\0")
    return digest.hexdigest()[:16]
