"""Folders and tables of inputs: labels, duplicates and splits."""
