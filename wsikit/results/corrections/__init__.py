"""What a user marks on a result, and the table that trains on it."""
