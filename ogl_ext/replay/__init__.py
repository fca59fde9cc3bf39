"""CUDA graphs: work is recorded once, checked against eager torch, and then replayed."""
