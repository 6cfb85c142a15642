"""Where weights come from: the hub, files of weights, and a copy of the user's own module."""
