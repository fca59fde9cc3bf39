"""Run folders and everything stored in them, and readers for the text files users write."""

from ogl_ext.runs.checkpoints import latest_checkpoint
from ogl_ext.runs.files import read_json, write_bytes, write_json
from ogl_ext.runs.folder import RunFolder, unused_path
from ogl_ext.runs.metrics import read_metrics
from ogl_ext.runs.spreadsheet import Table, read_table
from ogl_ext.runs.tensors import load_tensors, save_tensors
from ogl_ext.runs.text import read_text

__all__ = [
    "RunFolder",
    "Table",
    "latest_checkpoint",
    "load_tensors",
    "read_json",
    "read_metrics",
    "read_table",
    "read_text",
    "save_tensors",
    "unused_path",
    "write_bytes",
    "write_json",
]
