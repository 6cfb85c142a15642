"""DICOM slides: a series of files, each with some of the frames of one level."""
