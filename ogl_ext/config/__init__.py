"""What the user can set: typed sections, presets, and which source of a value wins."""
