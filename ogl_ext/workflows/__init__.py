"""The jobs. Each file gives its command's flags and its list of phases."""
