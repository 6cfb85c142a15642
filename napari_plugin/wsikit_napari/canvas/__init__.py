"""What is on the canvas: the slide, its maps and what is drawn on it."""
