"""The workers, which fill in tasks: on a model here or behind a server, or with tools."""
