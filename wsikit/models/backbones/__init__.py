"""The networks that turn images into features: their names, layouts and sources."""
