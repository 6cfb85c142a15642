"""A slide's nuclei: their shapes and stains, the seams between tiles, and what is counted."""
