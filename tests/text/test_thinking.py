"""Telling the thinking from the reply."""

import pytest
from scaffold_cpu import RequestError
from scaffold_cpu.text.thinking import ends_in_thinking, split_thinking, thinking_variables
from support.thinking import leaves_thinking_open


@pytest.mark.parametrize(
    ("text", "began", "parts"),
    [
        (" <think>\na\n</think>\n\nb </think>", False, ("a", "b </think>", False)),
        ("<think>a", False, ("a", "", True)),
        ("a</think>b", True, ("a", "b", False)),
        ("a</think>b", None, ("a", "b", False)),
        ("a</think>b", False, ("", "a</think>b", False)),
        ("a", True, ("a", "", True)),
        (" a <think>b</think>", None, ("", " a <think>b</think>", False)),
    ],
)
def test_a_sample_is_split(text, began, parts):
    split = split_thinking(text, began)

    assert (split.thinking, split.reply, split.unfinished) == parts


@pytest.mark.parametrize(
    ("prompt", "is_open"),
    [
        ("<|im_start|>assistant\n<think>\n", True),
        ("<｜Assistant｜><think>So far" + " so good" * 20, True),
        ("Use <think> and </think>.<|im_end|>\n<|im_start|>assistant\n", False),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", False),
        ("<|im_start|>user\n<think> a tag?<|im_end|>\n<|im_start|>assistant\n", False),
        ("Q: What does <think> mean?\nA:", False),
        ("<s>user\nExplain:\n<think>\nabc</s>\n<s>assistant:", False),
        ("", False),
    ],
)
def test_a_prompt_may_leave_the_thinking_open(tiny_llm, prompt, is_open):
    tokenizer = tiny_llm.tokenizer

    assert ends_in_thinking(prompt) == is_open
    assert leaves_thinking_open(tokenizer, tokenizer.encode(prompt)) == is_open


def test_an_unknown_effort_is_refused():
    with pytest.raises(RequestError, match="reasoning_effort must be one of none, minimal"):
        thinking_variables("some")


def test_a_call_in_channels_keeps_the_header_that_names_its_tool():
    call = "<|channel|>commentary to=functions.add<|message|>{}"
    text = f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{call}"

    split = split_thinking(text)

    assert (split.thinking, split.unfinished) == ("Hm.", False) and split.reply.endswith(call)
