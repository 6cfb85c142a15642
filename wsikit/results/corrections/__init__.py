"""A reviewer's corrections, and the table that trains on them."""
