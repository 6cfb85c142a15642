"""The Teach panel: paint examples, watch the map follow, and save the model."""
