"""The sample store: an engine that replays from SQLite whatever was computed before."""
