"""`python -m ogl_ext.evaluate`."""

from ogl_ext.cli import run_command

if __name__ == "__main__":
    raise SystemExit(run_command("evaluate"))
