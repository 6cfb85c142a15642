"""Train the network for nuclei on outlined fields, on made-up tissue and on its own answers."""
