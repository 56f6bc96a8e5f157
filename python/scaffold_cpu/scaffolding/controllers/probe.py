"""A linear probe on the generator's hidden states: its file, its features and its scorer."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from scaffold_cpu.records import FileError, States, opening, replacing

from ..runtime.controller import Steps
from ..tasks.prompts import prompt_token_ids
from ..tasks.settings import sampling_settings
from ..tasks.task import GenerationTask
from .native_reward import SCORE_TEMPERATURE, NativeRewardController

_FORMAT = "scaffold-cpu-probe 1"


def probe_features(states: States) -> NDArray[np.float32]:
    """The mean of a reply's states and its last one, each state at a root mean square of 1."""
    if not len(states):
        states = np.zeros((1, *states.shape[1:]), np.float32)
    scaled = states / np.sqrt(np.square(states).mean(axis=-1, keepdims=True) + 1e-12)
    features: NDArray[np.float32] = np.stack([scaled.mean(axis=0), scaled[-1]]).ravel()
    return features


@dataclass(frozen=True, eq=False)
class Probe:
    """`weights @ features + bias` is the log of a sample's odds, among those of its problem."""

    model: str
    digest: str
    """Of that model's weights."""
    layers: list[int]
    weights: NDArray[np.float32]
    bias: float

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Probe":
        try:
            with opening(Path(path)), safe_open(path, "numpy") as file:
                about = json.loads(file.metadata()[_FORMAT])
                return cls(**about, weights=file.get_tensor("weights"))
        except (SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
            cause = "not a probe of scaffold-cpu fit, nor a GGUF file or a model's folder"
            raise FileError(Path(path), cause) from error

    def save(self, path: str | os.PathLike[str]) -> None:
        about = {name: value for name, value in vars(self).items() if name != "weights"}
        with replacing(Path(path)) as draft:
            draft.write_bytes(save({"weights": self.weights}, {_FORMAT: json.dumps(about)}))


class ProbeController(NativeRewardController):
    """`worker` is the generator, which must also be tagged `REWARD`.

    A sample that was drawn with `sampling_params` has its states already. Any other is read again.
    """

    _shared = ("probe", "tokenizer")

    def __init__(self, probe: Probe | str | os.PathLike[str], worker: Any) -> None:
        super().__init__()
        self.probe = probe if isinstance(probe, Probe) else Probe.load(probe)
        if (digest := worker.identity().get("weights")) != self.probe.digest:
            this = "this model's weights differ" if digest else "it needs that model's weights here"
            raise ValueError(f"the probe was fitted for {self.probe.model}, and {this}")
        self.tokenizer = worker.tokenizer
        self.sampling_params = {"hidden_layers": self.probe.layers, "logits_from": -1}

    def process(self, tasks: Sequence[Any], **kwargs: Any) -> Steps:
        self.scores = None
        requests = {at: self._request(task) for at, task in enumerate(tasks) if self._lacks(task)}
        if requests:
            yield list(requests.values())
        states = [
            requests[at].prompt_hidden_states if at in requests else task.hidden_states
            for at, task in enumerate(tasks)
        ]
        odds = (np.sum(self.probe.weights * probe_features(each), dtype=float) for each in states)
        # At the default temperature, a vote then weighs a sample by its odds.
        self.scores = [0.5 + SCORE_TEMPERATURE * float(each + self.probe.bias) for each in odds]

    def _lacks(self, task: Any) -> bool:
        layers = list(sampling_settings(task).get("hidden_layers") or ())
        return getattr(task, "hidden_states", None) is None or layers != self.probe.layers

    def _request(self, task: Any) -> GenerationTask:
        prompt = prompt_token_ids(task, self.tokenizer)
        reply = task.output_tokens or self.tokenizer.encode(
            task.output_str, add_special_tokens=False
        )
        return GenerationTask(
            worker_tag=self.WorkerTag.REWARD,
            input_tokens=prompt + reply[:-1],
            max_tokens=0,
            hidden_layers=self.probe.layers,
            logits_from=len(prompt) - 1,
        )
