"""metrics.json and the report's page."""
