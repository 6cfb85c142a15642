"""One `Source` for each family of files."""
