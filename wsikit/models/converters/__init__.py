"""Classifiers that were made with other tools, turned into models."""
