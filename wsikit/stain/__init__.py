"""Macenko stain normalisation: fit once per group, apply to batches."""
