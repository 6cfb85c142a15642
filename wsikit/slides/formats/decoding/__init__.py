"""From a file's bytes to its samples, in bounded memory and with any damage noticed."""
