"""One `Reader` for each family of files."""
