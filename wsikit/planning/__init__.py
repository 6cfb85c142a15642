"""From a slide to a `TilePlan`, and from that to pixels. No Dask, and nothing is written."""
