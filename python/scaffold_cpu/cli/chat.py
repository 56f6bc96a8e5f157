"""`scaffold-cpu chat`: a conversation in the terminal. On a pipe, stdout gets only the replies."""

import argparse
import os
import re
import sys
import time
from contextlib import closing, suppress
from typing import Any

from scaffold_cpu import CompletionOutput, EngineError, ModelLoadError, SamplingParams
from scaffold_cpu.records import printable
from scaffold_cpu.scaffolding import (
    DEFAULT_SAMPLING,
    STRATEGY_NAMES,
    CpuWorker,
    ScaffoldingLlm,
    Setup,
    Strategy,
    TaskError,
    answer_in,
    split_output,
)

from . import options
from .terminal import checked_input, one_line

# On Windows, importing tqdm has turned these codes on.
_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"
_PROMPT, _MORE = "> ", ". "
_HELP = f"""\
/strategy NAME [SAMPLES]  answer with a method: {", ".join(STRATEGY_NAMES)}
/strategy off             answer with one sample, as it is written
/clear                    forget the conversation
/exit                     leave, as the end of input does
Ctrl-C stops a reply. End a line with \\ to go on in the next."""
# A path, such as /usr/bin, is a message.
_COMMAND = re.compile(r"/[a-z?]+(\s|$)")
_SHOWN_VOTES, _ANSWER_COLUMNS = 5, 30


def add_parser(subparsers: options.Subparsers) -> None:
    summary = "talk to a model in the terminal"
    parser = subparsers.add_parser("chat", help=summary, description=summary)
    named = parser.add_mutually_exclusive_group()
    named.add_argument("name", metavar="MODEL", nargs="?", help="the same as --model")
    options.add_model_option(named)
    options.add_strategy_options(parser, default=None)
    options.add_chat_options(parser)
    options.add_sampling_options(parser)
    options.add_engine_options(parser)
    parser.set_defaults(handler=_chat)


def _chat(args: argparse.Namespace) -> int:
    args.model = args.model or args.name or options.DEFAULT_MODEL
    setup = options.setup_of(args, "chat")
    with setup.worker() as worker, closing(ChatSession(setup, worker, Console())) as session:
        return session.run()


class Console:
    def __init__(self) -> None:
        self.is_interactive = sys.stdin.isatty()
        self._can_dim = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        self._aside = sys.stdout if self._can_dim else sys.stderr
        # Whether the unfinished line is an aside. None at the start of a line.
        self._in_aside: bool | None = None
        if self.is_interactive and sys.stdout.isatty():
            _enable_line_editing()

    def read(self) -> str:
        """One message. A backslash at the end of a line carries it on. Raises `EOFError`."""
        lines = [self._read_line(_PROMPT)]
        with suppress(EOFError):  # End of input ends this message, and then the chat.
            while lines[-1].endswith("\\"):
                lines[-1] = lines[-1][:-1]
                lines.append(self._read_line(_MORE))
        return checked_input("\n".join(lines))

    def write(self, text: str, *, aside: bool = False) -> None:
        """An aside, such as thinking, is dimmed, and never shares a line with a reply."""
        if not text:
            return
        if self._in_aside is not aside:
            self.end_line()
        shown = printable(text)
        # The dimming ends with each piece, so that nothing can leave the terminal dim.
        shown = f"{_DIM}{shown}{_PLAIN}" if aside and self._can_dim else shown
        print(shown, end="", file=self._aside if aside else sys.stdout, flush=True)
        self._in_aside = None if text.endswith("\n") else aside

    def end_line(self) -> None:
        if self._in_aside is not None:
            print(file=self._aside if self._in_aside else sys.stdout, flush=True)
            self._in_aside = None

    def note(self, text: str) -> None:
        self.end_line()
        self.write(text + "\n", aside=True)

    def error(self, text: str) -> None:
        self.end_line()
        print(f"error: {one_line(text)}", file=sys.stderr, flush=True)

    def _read_line(self, prompt: str) -> str:
        if not self.is_interactive:
            return input()
        try:
            if sys.stdout.isatty():
                return input(prompt)
            print(prompt, end="", file=sys.stderr, flush=True)
            return input()
        except (EOFError, KeyboardInterrupt):
            print(file=self._aside, flush=True)
            raise


def _enable_line_editing() -> None:
    # Importing it is what gives `input` editing and a history. Windows' console has its own.
    with suppress(ImportError):
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            # So that a pasted text is one message, and not one for each of its lines.
            readline.parse_and_bind("set enable-bracketed-paste on")


class ChatSession:
    def __init__(self, setup: Setup, worker: CpuWorker, console: Console) -> None:
        self._setup, self._worker, self._console = setup, worker, console
        self._turns: list[dict[str, Any]] = []
        settings: dict[str, Any] = DEFAULT_SAMPLING | setup.plain_sampling(worker)
        self._params = SamplingParams(**settings)
        self._runtime: ScaffoldingLlm | None = None
        self._use(setup.strategy)

    def run(self) -> int:
        """Talk until the input ends. The exit status is 1 if a line from a pipe failed."""
        console, status = self._console, 0
        if console.is_interactive:
            console.note(f"{one_line(str(self._setup.model))}. /help lists the commands.")
        while True:
            try:
                if (line := console.read().rstrip()) in ("/exit", "/quit"):
                    return status
                if _COMMAND.match(line):
                    self._obey(*line.split())
                elif line:
                    self._answer(line.lstrip())
            except EOFError:
                return status
            except KeyboardInterrupt:
                if not console.is_interactive:
                    raise
            except (ValueError, ModelLoadError, TaskError, EngineError) as error:
                self._worker.stats()  # Raises if the engine died, and not just one reply.
                console.error(str(error))
                status = int(not console.is_interactive)

    def close(self) -> None:
        self._use(None)

    def _obey(self, *words: str) -> None:
        match words:
            case ["/help" | "/?"]:
                self._console.note(_HELP)
            case ["/clear"]:
                self._turns.clear()
                self._console.note("The conversation is forgotten.")
            case ["/strategy", "off"]:
                self._use(None)
                self._console.note("Strategy: off")
            case ["/strategy", name] | ["/strategy", name, _]:
                self._switch(name, *words[2:])
            case ["/strategy", *_]:
                raise ValueError("give /strategy NAME [SAMPLES], or /strategy off")
            case _:
                raise ValueError(
                    f"{' '.join(words)} is no command: see /help, or send it after a space"
                )

    def _switch(self, name: str, samples: str | None = None) -> None:
        if samples is not None and not samples.isdecimal():
            raise ValueError(f"the number of samples must be a whole number, not {samples!r}")
        strategy = self._setup.varied(name, None if samples is None else int(samples))
        self._use(strategy)
        size = f", samples: {strategy.samples}" if strategy.samples else ""
        self._console.note(f"Strategy: {name}{size}")

    def _use(self, strategy: Strategy | None) -> None:
        """If the strategy cannot be built, the one before it stays."""
        before = self._runtime
        if strategy is None:
            self._runtime = None
        else:
            self._runtime = ScaffoldingLlm(*self._setup.build(strategy, self._worker))
        if before is not None:
            before.shutdown()

    def _answer(self, text: str) -> None:
        messages = [*self._turns, {"role": "user", "content": text}]
        before, started = self._worker.stats(), time.perf_counter()
        reply = CompletionOutput(0)
        try:
            if self._runtime is None:
                self._stream(messages, reply)
            else:
                self._deliberate(self._runtime, messages, reply)
        except KeyboardInterrupt:
            self._console.note("[stopped]")
            raise
        finally:
            # What was shown before Ctrl-C is part of the conversation.
            if reply.text or reply.finish_reason:
                self._turns += [messages[-1], reply.to_message()]
        if reply.finish_reason == "length":
            self._console.note("[cut off by --max-tokens or a full context, which /clear empties]")
        after, seconds = self._worker.stats(), time.perf_counter() - started
        tokens = after.generated_tokens - before.generated_tokens
        self._console.note(
            f"[{tokens} tokens, {tokens / seconds:.1f} per second. Prompt tokens: "
            f"{after.prefill_tokens - before.prefill_tokens} computed, "
            f"{after.cached_tokens - before.cached_tokens} reused]"
        )

    def _stream(self, messages: list[dict[str, Any]], shown: CompletionOutput) -> None:
        result = self._worker.llm.chat_async(
            self._setup.with_system(messages),
            self._params,
            chat_template_kwargs=self._setup.template_options,
            streaming=True,
        )
        with closing(result):
            for _ in result:
                output = result.outputs[0]
                self._show(output.reasoning_content or "", output.text, shown)
                shown.finish_reason = output.finish_reason

    def _deliberate(
        self, runtime: ScaffoldingLlm, messages: list[dict[str, Any]], shown: CompletionOutput
    ) -> None:
        result = runtime.generate(self._setup.prompt(self._worker.tokenizer, messages))
        output = answer_in(result)
        split = split_output(output)
        self._show(split.thinking, split.reply, shown)
        shown.finish_reason = "length" if output.finish_reason == "length" else "stop"
        if votes := result.metadata.get("votes"):
            tally = (
                f"{one_line(str(answer))[:_ANSWER_COLUMNS]} ({round(count, 1):g})"
                for answer, count in votes[:_SHOWN_VOTES]
            )
            self._console.note(f"[Votes: {', '.join(tally)}]")

    def _show(self, thinking: str, text: str, shown: CompletionOutput) -> None:
        """Write what is new in a reply, and note it in `shown`."""
        new_thinking, new_text = (
            thinking[len(shown.reasoning_content or "") :],
            text[len(shown.text) :],
        )
        shown.reasoning_content, shown.text = thinking or None, text
        self._console.write(new_thinking, aside=True)
        self._console.write(new_text)
