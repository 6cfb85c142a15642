"""The `wsikit` command."""
