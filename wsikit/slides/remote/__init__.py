"""Slides in object stores and on web servers."""
