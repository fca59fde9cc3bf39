"""Whole jobs: settings and presets, search, selection and retraining."""
