"""Pictures of results, and the colours of classes."""
