"""Plain TIFF, OME-TIFF and Aperio's slides, read without OpenSlide."""
