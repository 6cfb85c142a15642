"""A result's map: its cells, its foci, its sizes, and the tiles that are worth a look."""
