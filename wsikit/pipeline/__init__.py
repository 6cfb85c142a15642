"""Dask tasks, clusters, resume and the summary."""
