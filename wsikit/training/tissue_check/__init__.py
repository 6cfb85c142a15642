"""A second head that tells a model's own organ from other tissue."""
