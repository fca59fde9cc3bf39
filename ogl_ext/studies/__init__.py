"""The two studies of the OGL paper: forgetting in stages, and how well a supernet ranks."""
