"""Qt pieces that know nothing of slides."""
