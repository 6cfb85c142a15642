"""The feature files of TRIDENT, CLAM and STAMP, which stand for slides."""
