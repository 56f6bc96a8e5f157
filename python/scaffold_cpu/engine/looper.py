"""Starts whichever engine the options describe, and offers it as a queue."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from scaffold_cpu._native import Request, RequestError
from scaffold_cpu.records import (
    EngineStats,
    GenerationStep,
    ModelInfo,
    Overrides,
    SamplingParams,
    checked_params,
    engine_fields,
)
from scaffold_cpu.text import Tokenizer, thinking_rule

from .identity import LoadedModel, load_model
from .mpi.tensor_parallel import start_ranks
from .options import EngineOptions, ModelName
from .replicas.replicated_engine import start_replicas
from .store.database import Database
from .store.stored_engine import with_store


class Looper:
    """A model on its own thread, which batches whatever is submitted. Thread-safe.

    `model` is a Hub id, `owner/repo:QUANT`, a folder or a GGUF file. docs/api.md lists the
    `options`. With `tensor_parallel_size`, only rank 0 returns from the constructor: the others
    serve inside it, and exit when the engine shuts down.
    """

    def __init__(
        self,
        model: ModelName | LoadedModel,
        *,
        tokenizer: ModelName | None = None,
        revision: str | None = None,
        tensor_parallel_size: int | None = None,
        sample_store: ModelName | None = None,
        **options: Any,
    ) -> None:
        options |= {"tokenizer": tokenizer, "revision": revision, "sample_store": sample_store}
        options["tensor_parallel_size"] = tensor_parallel_size
        self._engine, self._tokenizer, *_ = start_engine(model, options)
        # Also runs at exit, so that a forgotten engine does not compute through finalisation.
        weakref.finalize(self, self._engine.shutdown)
        self._info = self._engine.model_info()

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @property
    def model_info(self) -> ModelInfo:
        return self._info

    def submit(
        self, token_ids: Sequence[int], sampling_params: SamplingParams | None = None
    ) -> int:
        """Queue a request and return its id. Each of its samples gets exactly one final step."""
        params = checked_params(sampling_params)
        if not params.exclude_input_from_output:
            raise RequestError(
                "exclude_input_from_output=False needs LLM: a Looper's steps hold only new tokens"
            )
        request = make_request(self._tokenizer, self._info, token_ids, params)
        self._engine.submit([request])
        return request.id

    def pull_tokens(self, timeout: float | None = None) -> list[GenerationStep]:
        """Wait for the next steps of any request. The list is empty if `timeout` seconds pass."""
        return self._engine.pull_tokens(timeout)

    def cancel(self, request_id: int) -> None:
        """End a request's unfinished samples. Late or repeated calls do nothing."""
        self._engine.cancel(request_id)

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def shutdown(self) -> None:
        """Fail the requests in flight and free the model. Repeated calls do nothing."""
        self._engine.shutdown()

    def __enter__(self) -> "Looper":
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


def start_engine(
    model: ModelName | EngineOptions | LoadedModel, keywords: Mapping[str, Any]
) -> LoadedModel:
    """In this process, over MPI ranks or as Ray's replicas, and behind a store if there is one."""
    if not isinstance(model, EngineOptions | LoadedModel):
        model = EngineOptions.of(model, keywords)
    elif given := [name for name, value in keywords.items() if value is not None]:
        raise RequestError(f"{', '.join(given)} cannot apply to an engine that is set up already")
    if isinstance(model, LoadedModel):
        return model
    # First, so that a mistake costs no wait.
    database = None if model.sample_store is None else Database(model.sample_store)
    if model.replicas is not None:
        loaded = start_replicas(model)
    elif model.tensor_parallel_size is not None:
        loaded = start_ranks(model)
    else:
        loaded = load_model(model.locate(), model)
    return loaded if database is None else loaded._replace(engine=with_store(loaded, database))


def make_request(
    tokenizer: Tokenizer,
    info: ModelInfo,
    token_ids: Sequence[int],
    params: SamplingParams,
    *,
    on_demand: bool = False,
) -> Request:
    params = Overrides.active.sampling(params)
    thinking = thinking_rule(tokenizer, token_ids, params, info.max_seq_len)
    return Request(token_ids, on_demand=on_demand, thinking=thinking, **engine_fields(params))
