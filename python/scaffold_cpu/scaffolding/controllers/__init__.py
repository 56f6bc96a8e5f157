"""The inference-time methods, one to a module."""
