"""Correct a stored result, and make the table that trains on its corrections."""
