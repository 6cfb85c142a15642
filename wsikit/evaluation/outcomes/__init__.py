"""Scoring a model that gives a value: a score, or a risk."""
