"""Fit models, and compare them on the same folds."""
