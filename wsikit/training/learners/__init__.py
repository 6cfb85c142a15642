"""The ways to fit a model to rows: a linear probe, or a network by gradient descent."""
