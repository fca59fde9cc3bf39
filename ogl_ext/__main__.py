"""`python -m ogl_ext COMMAND`, the same as `ogl COMMAND`."""

from ogl_ext.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
