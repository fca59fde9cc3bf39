"""The sizes past which input is refused, always from a header, before it is decoded."""

from ogl_ext.errors import InputError

MAX_IMAGE_PIXELS = 80_000_000
TOO_MANY_PIXELS = f"over the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels"
MAX_IMAGE_FILE_BYTES = 512 * 2**20
MAX_IMAGE_BYTES = 2**30
MAX_ARRAY_BYTES = 8 * 2**30
MAX_CHANNELS = 64
MAX_CLASSES = 25_000
MIN_SIDE = 4
MAX_SIDE = 2048


def check_array_bytes(origin: object, size: int) -> None:
    if size > MAX_ARRAY_BYTES:
        raise InputError(
            f"{origin}: holds {size / 2**30:,.1f} GiB, and the limit for one array is "
            f"{MAX_ARRAY_BYTES >> 30} GiB. Save the images in class folders, which are streamed."
        )
