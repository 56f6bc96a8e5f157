"""The OpenAI-style server behind `scaffold-cpu serve`. Its interface to users is HTTP.

A request comes over a connection (`process`), passes `gateway`, and is read as one of `bodies`.
A route of `app` starts it as one of `jobs`, whose progress `replies` writes in OpenAI's shapes.
"""

from scaffold_cpu.scaffolding import Setup

from .settings import ServerSettings as ServerSettings


def serve(settings: ServerSettings, setup: Setup, host: str, port: int) -> None:
    """Load the model, and serve until SIGTERM or Ctrl-C."""
    # Only now, since the rest needs the server extra.
    from .process import run_server

    run_server(settings, setup, host, port)
