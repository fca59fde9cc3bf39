"""The measurements behind `forgetting` and `ranking`."""
