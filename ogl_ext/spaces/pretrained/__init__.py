"""The space of narrowed and shortened copies of one pretrained timm model."""

from ogl_ext.spaces.pretrained.backbone import DEFAULT_MODEL
from ogl_ext.spaces.pretrained.space import PREFIX, PretrainedSpace

__all__ = ["DEFAULT_MODEL", "PREFIX", "PretrainedSpace"]
