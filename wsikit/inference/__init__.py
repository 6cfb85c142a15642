"""Batches of windows in, probabilities or features out."""
