"""Train a small network to imitate a slow model on unlabelled slides, and check that it does."""
