"""Each interface that lists the sampling fields agrees with `SamplingParams`."""

from dataclasses import fields

import pytest
from scaffold_cpu import SamplingParams, _native
from scaffold_cpu.cli import options
from scaffold_cpu.scaffolding import GenerationTask, OpenaiWorker
from scaffold_cpu.server.bodies import ChatBody, CompletionBody

NAMES = {field.name for field in fields(SamplingParams)}
# What only a program that holds the model can ask for, or the routes spell in OpenAI's way.
LOCAL = {"pad_id", "return_context_logits", "prompt_logprobs", "exclude_input_from_output"}
# A client's pattern could be made slow to match, so the server takes no `stop_line`.
LOCAL |= {"logits_from", "hidden_layers", "stop_line"}


def test_the_server_takes_every_field_that_can_travel():
    assert set(ChatBody.model_fields) >= NAMES - LOCAL


def test_the_command_line_has_no_field_of_its_own():
    assert set(options._SAMPLING) <= NAMES


def test_our_server_takes_whatever_our_remote_worker_sends():
    values = dict.fromkeys(NAMES - LOCAL - {"guided_decoding"}, 1)
    sent = OpenaiWorker(None, "m").convert_task_params(
        GenerationTask(custom_sampling_params=values)
    )
    names = {*sent.pop("extra_body"), *sent}

    assert (
        set(values) - {"n"}
        <= names
        <= set(CompletionBody.model_fields) | set(ChatBody.model_fields)
    )


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"temperature": 0, "top_k": 9},
        {"top_k": 1},
        {"top_k": 9},
        {"min_p": 0},
        {"top_p": 1},
        {"temperature": 2},
    ],
)
def test_greedy_means_what_it_does_to_the_engine(tiny_llm, given):
    params = SamplingParams(n=4, max_tokens=12, seed=0, ignore_eos=True, **given)

    samples = {tuple(output.token_ids) for output in tiny_llm.generate("a", params).outputs}
    assert _native.Request([5], **given).is_greedy == (len(samples) == 1)
