"""The network that finds nuclei, and the step from its maps to separate nuclei."""
