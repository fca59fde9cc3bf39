"""Search spaces: their architectures, networks and costs."""

from ogl_ext.spaces.base import Architecture, Cost, Decision, Size, Space, Task
from ogl_ext.spaces.limits import Limits
from ogl_ext.spaces.network import DropPath, Network, Outputs
from ogl_ext.spaces.parsing import parse_architecture, read_architecture
from ogl_ext.spaces.table import SPACES, get_space

__all__ = [
    "SPACES",
    "Architecture",
    "Cost",
    "Decision",
    "DropPath",
    "Limits",
    "Network",
    "Outputs",
    "Size",
    "Space",
    "Task",
    "get_space",
    "parse_architecture",
    "read_architecture",
]
