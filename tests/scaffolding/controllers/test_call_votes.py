"""A vote compares tool calls whole."""

import pytest
from scaffold_cpu import Tokenizer
from scaffold_cpu.answers.votes import CallExtractor
from scaffold_cpu.scaffolding import (
    AssistantMessage,
    ChatTask,
    EarlyVoteController,
    MajorityVoteController,
    NativeGenerationController,
    TaskStatus,
    Worker,
)
from scaffold_cpu.text.chat.prepare import prepare_chat
from scaffolding.scripted import Following, ScriptedWorker, answer
from support.replying import ADD, HERMES_TEMPLATE, NOW, write_replying_model

HELLO = [{"role": "user", "content": "Hello"}]


def written(name, arguments):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caller")
    return Tokenizer(write_replying_model(folder, ["<unused>"], template=HERMES_TEMPLATE))


@pytest.mark.parametrize("kind", [MajorityVoteController, EarlyVoteController])
def test_calls_in_text_agree_only_in_name_and_every_argument(tokenizer, kind):
    replies = [
        written("add", '{"a": 1, "b": 3}'),
        "It is 3",
        written("add", '{"a": 2, "b": 3}') + written("now", "{}"),
        written("now", "{}") + written("add", '{"b":3,"a":2.0}'),
    ]
    hook = CallExtractor(prepare_chat(tokenizer, HELLO, None, tools=[ADD, NOW]))
    vote = kind(NativeGenerationController(), 4, extract_answer=hook, same_answer=lambda *_: True)

    result = answer(vote, ScriptedWorker(replies))

    assert result.outputs[0].text == replies[2]
    assert result.metadata["votes"] == [
        ('add({"a": 2, "b": 3}); now({})', 2),
        ('add({"a": 1, "b": 3})', 1),
        ("3", 1),
    ]


def test_a_vote_over_a_chat_counts_its_calls_and_keeps_the_winning_turn():
    arguments = iter(['{"a": 1, "b": 3}', '{"a": 2, "b": 3}', {"b": 3, "a": 2}])
    chat = ChatTask.create_from_messages(HELLO, [ADD])

    class Calling(Worker):
        async def run_task(self, task):
            call = {"id": "c", "function": {"name": "add", "arguments": next(arguments)}}
            task.output_str = ""
            task.add_message(AssistantMessage("", tool_calls=[call]))
            return TaskStatus.SUCCESS

    vote = MajorityVoteController(NativeGenerationController(), 3)
    answer(Following(lambda task: vote.process([chat])), Calling())

    assert chat.customized_result_fields["answer"] == 'add({"a": 2, "b": 3})'
    assert chat.messages[-1].tool_calls[0]["function"]["arguments"] == '{"a": 2, "b": 3}'
