"""The marks that a result reads: their records, their file and their shapes."""
