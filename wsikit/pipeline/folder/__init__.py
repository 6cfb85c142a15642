"""A results folder: whose it is, what it holds, and what is left to run."""
