"""The Nuclei tab."""
