"""One module per command. Each imports the library late, so that `--help` stays quick."""
