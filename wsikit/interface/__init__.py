"""How the library meets its caller: checked arguments in, and messages and progress out."""
