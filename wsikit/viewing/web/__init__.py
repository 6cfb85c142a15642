"""Results in a browser: one page, which is served from a folder or written out as files."""
