"""The one training loop, scoring, and training in several processes."""
