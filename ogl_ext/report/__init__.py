"""report.html: one offline page about a finished run."""

from ogl_ext.report.page import write_report

__all__ = ["write_report"]
