"""Aggregation, the Zarr store, pictures and exports."""
