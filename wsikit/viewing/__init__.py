"""What any viewer shows of a slide and its result, with no toolkit: pixels, maps and words."""
