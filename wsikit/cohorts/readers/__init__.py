"""Tables and folders, read as people save them."""
