"""A model's input as a small picture that a page can hold."""

import base64
import io
import re

import numpy as np
from PIL import Image, ImageOps

from ogl_ext.data import Preprocessing
from ogl_ext.data.pixels import BYTE_RANGE, UNIT_RANGE

_LONGEST_SIDE = 224
_LOSSLESS_SIDE = 64  # up to here, single pixels can be seen
_EMBEDDED = re.compile(r"data:image/(png|jpeg);base64,[A-Za-z0-9+/=]+")


def embed(pixels: np.ndarray, preprocessing: Preprocessing) -> str:
    """H×W×C bytes as a `data:` address."""
    picture = Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
    if _is_measurement(preprocessing):
        picture = ImageOps.autocontrast(picture, preserve_tone=preprocessing.channels == 3)
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    kind, content = "png" if max(picture.size) <= _LOSSLESS_SIDE else "jpeg", io.BytesIO()
    picture.save(content, kind, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def is_embedded(address: object) -> bool:
    return isinstance(address, str) and _EMBEDDED.fullmatch(address) is not None


def explanation(preprocessing: Preprocessing) -> str:
    """How the pictures differ from their files."""
    channels = preprocessing.channels
    text = f"Each is shown as the model saw it, at {preprocessing.height}×{preprocessing.width}"
    text += ", but with its contrast stretched." if _is_measurement(preprocessing) else "."
    if channels == 2:
        text += " Only the first of its 2 channels is shown."
    elif channels > 3:
        text += f" The first 3 of its {channels} channels are shown as red, green and blue."
    return text


def _is_measurement(preprocessing: Preprocessing) -> bool:
    """Such images often fill little of their range, and would look black."""
    usual = preprocessing.value_range in (None, UNIT_RANGE, BYTE_RANGE)
    return not usual or preprocessing.channels not in (1, 3)
