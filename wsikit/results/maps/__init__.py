"""The geometry of a map: its cells, and its foci."""
