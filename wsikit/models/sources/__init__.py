"""Where weights come from: the hub, files of weights, and other tools."""
