"""The panels. Each calls the library and shows its answer."""
