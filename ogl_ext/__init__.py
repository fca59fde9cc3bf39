"""One-shot architecture search with orthogonal gradient learning."""

__version__ = "0.1.0"
