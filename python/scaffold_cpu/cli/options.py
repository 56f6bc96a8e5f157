"""The options that subcommands share. Each `add_*` function has one that reads its options back."""

import argparse
import json
import re
from typing import Any, Literal, TypeAlias

from scaffold_cpu.engine import EngineOptions
from scaffold_cpu.scaffolding import (
    DEFAULT_MAX_TOKENS,
    DEFAULT_SAMPLING,
    DEFAULT_THINKING_TOKENS,
    SAMPLES_HELP,
    STRATEGY_NAMES,
    RemoteServer,
    Setup,
)

Subparsers: TypeAlias = "argparse._SubParsersAction[Any]"

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text!r}")
    return int(text)


def byte_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]+)(?:([KMG])(?:i?B)?)?", text, re.IGNORECASE)
    if match is None:
        raise argparse.ArgumentTypeError(f"must be a size such as 512M or 2G, not {text!r}")
    return int(match[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[(match[2] or "").upper()]


def key_and_value(text: str) -> tuple[str, Any]:
    """The value is JSON where it can be. Otherwise it is text, with `\\n` for a new line."""
    key, is_pair, value = text.partition("=")
    if not (key and is_pair):
        raise argparse.ArgumentTypeError(f"must be KEY=VALUE, not {text!r}")
    try:
        return key.replace("-", "_"), json.loads(value)
    except (ValueError, RecursionError):
        return key.replace("-", "_"), value.replace("\\n", "\n")


def _option(
    kind: Any, metavar: str, help: str, *aliases: str, **more: Any
) -> tuple[tuple[str, ...], dict[str, Any]]:
    return aliases, {"type": kind, "metavar": metavar, "help": help, **more}


# By the name of the keyword that each option becomes.
_ENGINE = {
    "quantization": _option(str, "KIND", "auto (default), q8, q5, q4 or none"),
    "num_threads": _option(positive_int, "N", "default: the performance cores", "--threads"),
    "max_batch_size": _option(positive_int, "N", "most samples computed together"),
    "max_num_tokens": _option(positive_int, "N", "most tokens computed in one step"),
    "max_seq_len": _option(positive_int, "N", "longest prompt plus output"),
    "kv_cache_bytes": _option(byte_size, "SIZE", "limit of the KV cache, such as 2G"),
    "kv_cache_bits": _option(int, "BITS", "8 or 16 (default: 8 in most families)"),
    "revision": _option(str, "REV", "branch, tag or commit of a Hub model"),
    "tokenizer": _option(str, "MODEL", "use this tokenizer instead of the model's"),
    "draft_model": _option(str, "MODEL", "a small model that guesses tokens, for speed"),
}
_SAMPLING = {
    "max_tokens": _option(
        positive_int, "N", f"for each sample (default: {DEFAULT_MAX_TOKENS}; more if it thinks)"
    ),
    "max_thinking_tokens": _option(
        count,
        "N",
        f"then it answers (default: {DEFAULT_THINKING_TOKENS}, unless --max-tokens is given)",
    ),
    "seed": _option(int, "N", "makes the run repeat exactly"),
    "temperature": _option(
        float, "T", f"default: the model's, or {DEFAULT_SAMPLING['temperature']}"
    ),
    "top_p": _option(float, "P", f"default: the model's, or {DEFAULT_SAMPLING['top_p']}"),
    "top_k": _option(int, "K", "sample among the K likeliest tokens"),
    "min_p": _option(float, "P", "drop tokens less than P times as likely as the best"),
    "repetition_penalty": _option(float, "X", "above 1 discourages repeats"),
    "stop": _option(str, "TEXT", "end a sample at this text; may be repeated", action="append"),
}


def add_model_option(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument("--model", help=f"Hub id, folder or GGUF file (default: {DEFAULT_MODEL})")


def add_server_option(parser: argparse.ArgumentParser) -> None:
    summary = "use this OpenAI-compatible server's model; its key is in OPENAI_API_KEY"
    parser.add_argument("--base-url", metavar="URL", help=summary)


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    group = _add_group(parser, "engine", _ENGINE)
    group.add_argument(
        "--no-prefix-caching",
        dest="enable_prefix_caching",
        action="store_false",
        default=None,
        help="compute every prompt in full",
    )
    group.add_argument(
        "--no-speculation",
        dest="enable_speculation",
        action="store_false",
        default=None,
        help="guess no tokens; the output is the same",
    )


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `LLM` that were given."""
    return _given(args, *_ENGINE, "enable_prefix_caching", "enable_speculation")


def add_sampling_options(parser: argparse.ArgumentParser) -> None:
    _add_group(parser, "sampling", _SAMPLING)


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of `SamplingParams` that were given."""
    return _given(args, *_SAMPLING)


def add_chat_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("chat").add_argument
    add("--no-think", action="store_true", help="have a thinking model answer at once")
    add("--system", metavar="TEXT", help="the system message (default: the template's)")


def add_strategy_options(parser: argparse.ArgumentParser, *, default: str | None) -> None:
    group = parser.add_argument_group("strategy")
    group.add_argument(
        "--strategy",
        default=default,
        metavar="NAME",
        help=f"{', '.join(STRATEGY_NAMES)}, or your own module:factory (default: {default})",
    )
    group.add_argument(
        "--samples",
        type=positive_int,
        metavar="N",
        help=f"how many samples to draw ({SAMPLES_HELP})",
    )
    group.add_argument(
        "--reward-model",
        metavar="MODEL",
        help="the scorer: a probe, a reward model or a chat model",
    )
    group.add_argument(
        "--option",
        type=key_and_value,
        action="append",
        metavar="KEY=VALUE",
        help="an option of the strategy, such as scorer=judge; may be repeated",
    )


def strategy_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords that `Setup.of` and `evaluate` share."""
    return {"options": dict(args.option or ()), "reward_model": args.reward_model}


def setup_of(
    args: argparse.Namespace, prompts: Literal["chat", "raw", "either"], **engine: Any
) -> Setup:
    for name in _given(args, "samples", "option") if args.strategy is None else ():
        raise ValueError(f"--{name} needs --strategy")
    server = None
    if getattr(args, "base_url", None) is not None:
        args.model = (server := RemoteServer(args.base_url, args.model)).model
    return Setup.of(
        args.model,
        EngineOptions.of(args.model, engine_options(args) | engine),
        sampling_params=sampling_options(args),
        strategy=args.strategy,
        samples=args.samples,
        server=server,
        prompts=prompts,
        system=args.system,
        think=not args.no_think,
        **strategy_options(args),
    )


def _add_group(
    parser: argparse.ArgumentParser, title: str, options: dict[str, Any]
) -> "argparse._ArgumentGroup":
    group = parser.add_argument_group(title)
    for name, (aliases, settings) in options.items():
        group.add_argument("--" + name.replace("_", "-"), *aliases, **settings)
    return group


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}
