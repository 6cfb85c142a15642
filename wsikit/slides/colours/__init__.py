"""From a file's stored samples to the colours that a model or a screen takes."""
