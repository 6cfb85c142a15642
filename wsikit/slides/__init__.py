"""Open any slide or image, and read a region at a given µm/px."""
