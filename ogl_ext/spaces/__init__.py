"""Search spaces: their architectures, networks and costs."""

from ogl_ext.spaces.base import Architecture, Cost, Decision, Size, Space, Task
from ogl_ext.spaces.choice import Choice
from ogl_ext.spaces.drawing import draw_svg, draw_text
from ogl_ext.spaces.limits import Limits
from ogl_ext.spaces.network import DropPath, Network, Outputs
from ogl_ext.spaces.parsing import parse_architecture, read_architecture
from ogl_ext.spaces.table import SPACES, get_space

__all__ = [
    "SPACES",
    "Architecture",
    "Choice",
    "Cost",
    "Decision",
    "DropPath",
    "Limits",
    "Network",
    "Outputs",
    "Size",
    "Space",
    "Task",
    "draw_svg",
    "draw_text",
    "get_space",
    "parse_architecture",
    "read_architecture",
]
