"""Learn from slide labels alone, by pooling the features of each slide's tiles."""
