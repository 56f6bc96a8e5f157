"""`scaffold-cpu serve`: serve a model to OpenAI clients."""

import argparse
import os
from importlib.util import find_spec

from scaffold_cpu.server import ServerSettings, serve

from . import options

_KEY_VARIABLE = "SCAFFOLD_CPU_API_KEY"
_EXTRA = ("fastapi", "uvicorn", "prometheus_client")
# By the name that each has in `ServerSettings`.
_LIMITS = {
    "max_body_bytes": (options.byte_size, "SIZE", "of a request's body"),
    "max_n": (options.positive_int, "N", "choices in a request: n times its prompts"),
    "max_queue": (options.positive_int, "N", "choices of all requests, running or waiting"),
    "client_timeout": (
        options.positive_int,
        "N",
        "seconds for a client to send its request, and in all to hold up the reply",
    ),
    "drain_seconds": (options.positive_int, "N", "the wait for requests in flight at shutdown"),
}


def add_parser(subparsers: options.Subparsers) -> None:
    summary = "serve a model, or a strategy, to OpenAI clients"
    parser = subparsers.add_parser(
        "serve",
        help=summary,
        description=summary,
        epilog="--samples, --option and the sampling options need --strategy. A request's fields "
        "override them.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="Hub id, folder or GGUF file")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=_port, default=8000, help="0 takes any free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"that clients must send (default: ${_KEY_VARIABLE})")
    add("--served-model-name", metavar="NAME", help="that clients ask for (default: MODEL)")
    add(
        "--allow-origin",
        metavar="ORIGIN",
        action="append",
        help="let web pages from there call the server; may be repeated (default: none)",
    )
    add(
        "--allow-host",
        metavar="NAME",
        action="append",
        help="a name by which a proxy passes requests on to a loopback server; may be repeated",
    )
    add(
        "--sample-store",
        metavar="PATH",
        help="keep greedy and seeded samples there, and replay them (default: keep nothing)",
    )
    limits = parser.add_argument_group("limits")
    for name, (kind, metavar, meaning) in _LIMITS.items():
        limits.add_argument(
            "--" + name.replace("_", "-"),
            type=kind,
            metavar=metavar,
            default=getattr(ServerSettings, name),
            help=f"{meaning} (default: %(default)s)",
        )
    options.add_strategy_options(parser, default=None)
    options.add_chat_options(parser)
    options.add_sampling_options(parser)
    options.add_engine_options(parser)
    parser.set_defaults(handler=_serve)


def _serve(args: argparse.Namespace) -> None:
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise ImportError(f'serve needs {", ".join(missing)}: pip install ".[server]" in a clone')
    settings = ServerSettings(
        model_name=args.served_model_name or args.model,
        api_key=os.environ.get(_KEY_VARIABLE) if args.api_key is None else args.api_key,
        allowed_origins=tuple(args.allow_origin or ()),
        allowed_hosts=tuple(name.lower().partition(":")[0] for name in args.allow_host or ()),
        **{name: getattr(args, name) for name in _LIMITS},
    )
    if args.strategy is None and (sampling := options.sampling_options(args)):
        flag = "--" + next(iter(sampling)).replace("_", "-")
        raise ValueError(f"{flag} needs --strategy: without one, each request says how to sample")
    serve(
        settings,
        options.setup_of(args, "either", sample_store=args.sample_store),
        args.host,
        args.port,
    )


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be a number from 0 to 65535, not {text!r}")
    return int(text)
