"""What `ask`, `chat`, `serve` and `eval` run with. Every default is settled here, once."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, Literal

from scaffold_cpu import LLM, ModelLoadError, RequestError, SamplingParams, Tokenizer
from scaffold_cpu.engine import EngineOptions, ModelName, brief_identity
from scaffold_cpu.hub import absolute_name, advised_sampling, generation_config
from scaffold_cpu.records import check_ranges
from scaffold_cpu.text import may_think, strftime_now, thinking_variables

from ..runtime.branches import check_seed
from ..runtime.controller import Controller
from ..runtime.worker import Worker
from ..tasks.prompts import Conversation, chat_prompt, conversation_of, with_conversation
from ..tasks.settings import TOKEN_LIMITS
from ..workers.cpu import CpuWorker
from ..workers.model import ModelWorker
from ..workers.remote import RemoteServer, RemoteWorker
from .functions import source_digest
from .scorers import RewardModel
from .strategy import Strategy, built_in_strategy

DEFAULT_MAX_TOKENS = 512
# A thinking model gets this many for its thinking, and as many again for its reply.
DEFAULT_THINKING_TOKENS = 1024

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What the user chose, and what the model supplies for the rest. No weights are loaded."""

    model: ModelName
    """As the user named it."""
    engine: EngineOptions
    sampling: Mapping[str, Any]
    """The fields of `SamplingParams` that the user gave."""
    strategy: Strategy | None
    """None if replies are plain, unless a request or a turn chooses a method."""
    reward_model: RewardModel | None
    prompts: Literal["chat", "raw", "either"]
    system: str | None
    think: bool
    server: RemoteServer | None = None
    """If the model is a server's. `engine` then has nothing but a tokenizer."""
    date: str | None = None
    """What a chat template is told that today is. None is the real date."""
    stored_defaults: Mapping[str, Any] | None = None
    """What `defaults` were when a run that is being resumed began."""

    @classmethod
    def of(
        cls,
        model: ModelName,
        engine: EngineOptions,
        *,
        sampling_params: Mapping[str, Any],
        strategy: str | None,
        reward_model: ModelName | RewardModel | None = None,
        server: RemoteServer | None = None,
        prompts: Literal["chat", "raw", "either"] = "chat",
        system: str | None = None,
        think: bool = True,
        **for_strategy: Any,
    ) -> "Setup":
        """Check the user's choices, so that a mistake costs no wait."""
        if prompts == "raw" and (not think or system is not None):
            raise ValueError("--no-think and --system need the chat template, which --raw skips")
        check_seed(sampling_params.get("seed"))
        check_ranges(sampling_params)
        scorer = reward_model
        if not isinstance(scorer, RewardModel | None):
            scorer = RewardModel(scorer, vars(engine))
        given = {name for name, value in vars(engine).items() if value is not None}
        if server and (local := sorted(given - {"model", "tokenizer"})):
            raise ValueError(f"{', '.join(local)} cannot apply to a server's model")
        if server and scorer and scorer.probe:
            raise ValueError("a probe needs hidden states, which a server does not give")
        chosen = None
        if strategy is not None:
            chosen = Strategy(
                strategy, sampling_params=sampling_params, reward_model=scorer, **for_strategy
            )
        elif scorer:
            scorer.check()
        return cls(
            model=model,
            engine=engine,
            sampling=MappingProxyType(dict(sampling_params)),
            strategy=chosen,
            reward_model=scorer,
            prompts=prompts,
            system=system,
            think=think,
            server=server,
        )

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        """The model's advised `sampling`, whether it `thinks`, and the `date` if it reads one."""
        if self.stored_defaults is not None:
            return {"sampling": {}, "thinks": False, "date": None, **self.stored_defaults}
        if self.server:
            return self.server.defaults(think=self.think, raw=self.prompts == "raw")
        tokenizer, is_chat = self.engine.load_tokenizer(), self.prompts != "raw"
        if self.prompts == "chat" and tokenizer.chat_template is None:
            raise ValueError(
                f"{self.model} has no chat template: use an instruction-tuned model, or --raw "
                "in the commands that have it"
            )
        return {
            "sampling": advised_sampling(self.engine.model, self.engine.revision),
            "thinks": is_chat and _thinks_in_chat(tokenizer, self._template_options(self.date)),
            "date": self.date
            if is_chat and "strftime_now" in str(tokenizer.chat_template)
            else None,
        }

    @cached_property
    def template_options(self) -> Mapping[str, Any]:
        return self._template_options(self.defaults["date"] or self.date)

    @cached_property
    def limits(self) -> Mapping[str, int | None]:
        """The token limits of a method's samples. A plain reply has none but the user's."""
        limits = _token_limits(self.sampling, thinks=self.defaults["thinks"])
        if not self.defaults.get("limits_thinking", True):
            # Another server may refuse the field, so it gets it only from the user.
            limits["max_thinking_tokens"] = self.sampling.get("max_thinking_tokens")
        return limits

    def implied_limits(
        self, overrides: Mapping[str, Any], *, thinks: bool
    ) -> dict[str, int | None]:
        """The two limits were chosen together, so a request that changes one may move the other."""
        if "max_thinking_tokens" in overrides and "max_tokens" not in overrides:
            total = self.limits["max_tokens"] or 0
            reply = total - (self.limits["max_thinking_tokens"] or 0)
            return {
                "max_tokens": overrides["max_thinking_tokens"] + (reply if reply > 0 else total)
            }
        wanted = _token_limits(
            {**self.sampling, **overrides}, thinks=thinks or self.defaults["thinks"]
        )
        return {k: v for k, v in wanted.items() if v != self.limits[k] and k not in overrides}

    def with_system(self, messages: Messages) -> Messages:
        """The system message comes first, unless the conversation has its own."""
        roles = {message["role"] for message in messages}
        if self.system is None or not roles or roles & {"system", "developer"}:
            return messages
        return [{"role": "system", "content": self.system}, *messages]

    def prompt(
        self, tokenizer: Any, asked: str | Messages, question: str = "", **known: Any
    ) -> str | list[int]:
        """Of raw text or of a chat. `question` is what is asked, without instructions or shots."""
        if isinstance(asked, str):
            return with_conversation(
                asked, replace(Conversation.of_question(question or asked), **known)
            )
        prompt = chat_prompt(tokenizer, self.with_system(asked), **self.template_options)
        conversation = conversation_of(prompt)
        return with_conversation(
            prompt, conversation and replace(conversation, question=question, **known)
        )

    def varied(self, name: str | None = None, samples: int | None = None, **hooks: Any) -> Strategy:
        """The method that a request or a turn chooses, with the command's settings and scorer."""
        if self.strategy is not None:
            return self.strategy.varied(name, samples, **hooks)
        return built_in_strategy(str(name), samples, self.sampling, self.reward_model, **hooks)

    def build(
        self, strategy: Strategy, worker: ModelWorker
    ) -> tuple[Controller, Mapping[Hashable, Worker]]:
        """The two arguments of `ScaffoldingLlm`."""
        return strategy.build(worker, self.defaults["sampling"])

    @contextmanager
    def worker(self) -> Iterator[Any]:
        """Load the model, or reach the server."""
        try:
            with self.new_worker() as worker:
                yield worker
        finally:
            if self.reward_model:
                self.reward_model.shutdown()

    def new_worker(self, loaded: LLM | None = None, stop_line: str | None = None) -> ModelWorker:
        """Its defaults also cover the tasks that a user's controller makes."""
        defaults = {**self.defaults["sampling"], **self.limits, "stop_line": stop_line}
        if self.server is None:
            return CpuWorker(loaded or self.engine, sampling_params=defaults)
        tokenizer, extra_body = self.check_server()
        chat = None
        if tokenizer is None and self.prompts != "raw":
            system = [] if self.system is None else [{"role": "system", "content": self.system}]
            chat = Conversation(system, template_options=self.template_options)
        return RemoteWorker(
            self.server, chat, sampling_params=defaults, tokenizer=tokenizer, extra_body=extra_body
        )

    def check_server(self) -> tuple[Tokenizer | None, dict[str, bool] | None]:
        """Refuse a method that the server cannot run. Gives its tokenizer and extra fields."""
        server, strategy = self.server, self.strategy
        if server is None or strategy is None:
            return None, None

        def refusal(lacking: str) -> ValueError:
            return ValueError(f"the strategy {strategy.name} needs {lacking}")

        if (self._needs_tokenizer or self.prompts == "raw") and not server.continues_text:
            raise refusal(
                "/v1/completions here, to continue text or token ids; the server lacks it"
            )
        if "logprobs" in strategy.needs and not server.gives_logprobs(raw=self.prompts == "raw"):
            raise refusal("logprobs, which the server does not give")
        fields = server.fields_for_token_ids if "token ids" in strategy.needs else {}
        if fields is None:
            raise refusal("token ids, which the server does not give")
        try:
            return self.engine.load_tokenizer() if self._needs_tokenizer else None, fields
        except ModelLoadError as error:
            raise refusal(f"token ids, and so the model's --tokenizer: {error}") from None

    def plain_sampling(self, worker: CpuWorker) -> dict[str, Any]:
        """That of a reply with no method. Refuses now what would make every such reply fail."""
        if worker.head != "vocabulary":
            raise ValueError(f"{self.model} is a reward model, which cannot generate")
        if given := {name: it for name, it in self.sampling.items() if name not in TOKEN_LIMITS}:
            worker.llm.generate([0], SamplingParams(max_tokens=0, **given))
        return {**self.defaults["sampling"], **self.sampling}

    def settings(self) -> dict[str, Any]:
        """Whatever can change an answer, with defaults spelt out. Threads and batches cannot."""
        engine = self.engine.that_change_bits()
        del engine["tensor_parallel_size"]  # Ranks only change rounding: see `identity`.
        return {
            "model": self.model if self.server else absolute_name(self.model),
            **({"remote": True} if self.server else {}),
            "revision": self.engine.revision,
            "tokenizer": self.engine.tokenizer,
            **engine,
            "raw": self.prompts == "raw",
            "system": self.system,
            # None unless given, as in the files from before the option.
            "no_think": None if self.think else True,
            "date": self.defaults["date"],
            **{name: limit for name, limit in self.limits.items() if limit is not None},
            **(self.strategy.settings(self.defaults["sampling"]) if self.strategy else {}),
        }

    def identity(self, *, by_sha256: bool = False) -> dict[str, Any]:
        """What of the models' files decides the answers. Nothing is loaded for it."""
        scorer = self.reward_model and self.reward_model.digest(by_sha256=by_sha256)
        rewards = {"reward_weights": scorer} if scorer else {}
        if self.server:
            return self.server.identity() | rewards
        tokenizer = self.engine.load_tokenizer()
        config = generation_config(self.engine.model, self.engine.revision)
        ends = [tokenizer.eos_token_id, config.get("eos_token_id"), config.get("suppress_tokens")]
        template = self.prompts != "raw" and [tokenizer.chat_template, tokenizer.bos_token_id]
        return {
            **brief_identity(self.engine, by_sha256=by_sha256),
            "chat_template": source_digest(ascii(template).encode()),
            "end_tokens": source_digest(ascii(ends).encode()),
            **rewards,
        }

    def _template_options(self, date: str | None) -> dict[str, Any]:
        options = thinking_variables(None if self.think else "none")
        # A server's template reads its own clock.
        if date is not None and (self.server is None or self._needs_tokenizer):
            options["strftime_now"] = partial(strftime_now, date=date)
        return options

    @property
    def _needs_tokenizer(self) -> bool:
        """Whether a server's prompts are rendered here."""
        needs = self.strategy.needs if self.strategy else ()
        return "tokenizer" in needs or self.engine.tokenizer is not None


def _token_limits(given: Mapping[str, Any], *, thinks: bool) -> dict[str, int | None]:
    """Those that are `given` stand. The others leave the model enough tokens for its reply."""
    total, thinking = map(given.get, TOKEN_LIMITS)
    if total is None:
        thinking = DEFAULT_THINKING_TOKENS if thinks and thinking is None else thinking
        total = (thinking or 0) + (DEFAULT_THINKING_TOKENS if thinks else DEFAULT_MAX_TOKENS)
    return dict(zip(TOKEN_LIMITS, (total, thinking), strict=True))


def _thinks_in_chat(tokenizer: Tokenizer, template_options: Mapping[str, Any]) -> bool:
    options = {"add_generation_prompt": True, **template_options}
    try:
        question = [{"role": "user", "content": "?"}]
        prompt = tokenizer.apply_chat_template(question, tokenize=False, **options)
    except RequestError:
        return False  # No template, or one whose failure the first real prompt will report.
    return may_think(tokenizer.chat_template or "", prompt)
