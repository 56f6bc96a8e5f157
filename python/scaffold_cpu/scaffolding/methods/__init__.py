"""Methods by name: a command's `Setup`, its `Strategy`, and their scorers."""
