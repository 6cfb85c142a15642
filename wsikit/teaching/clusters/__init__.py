"""Tissue types that nobody has named, for a folder of features or a teaching session."""
