"""Small summaries of images, by which copies and colour shortcuts are found."""
