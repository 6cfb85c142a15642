"""From the images in a file to one slide: its scans, their levels and their channels."""
