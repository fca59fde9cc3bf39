"""The phases that several jobs share. Each is a function of a `Run`."""
