"""A lock that the operating system releases when its holder ends, however it ends."""

import errno
import sys
import warnings
from pathlib import Path
from typing import BinaryIO

from ogl_ext.errors import InputError

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def lock_folder(folder: Path) -> BinaryIO:
    """Take the folder for this process until the returned file is closed."""
    file = (folder / ".lock").open("ab")
    try:
        _lock(file.fileno())
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            file.close()
            raise InputError(
                f"{folder}: another process is using this run folder. Wait for it to end, or "
                "choose another --out."
            ) from error
        # Some cluster file systems are mounted without locks; a run there is still worth having.
        warnings.warn(
            f"{folder} cannot be locked ({error.strerror}); start only one run in it.", stacklevel=2
        )
    return file
