"""Run a recipe of several trainings, and compare them."""
