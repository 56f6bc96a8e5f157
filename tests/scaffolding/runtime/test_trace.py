import copy
import gc
import json
import pickle
import random
import weakref

import numpy as np
import pytest
from scaffold_cpu import Logprob
from scaffold_cpu.scaffolding import (
    AbortedError,
    BeamSearchController,
    BestOfNController,
    ChatTask,
    ConfidenceController,
    Controller,
    CpuWorker,
    GenerationTask,
    MajorityVoteController,
    MCPCallTask,
    NativeGenerationController,
    NativeRewardController,
    ScaffoldingLlm,
    ScaffoldingResult,
    Strategy,
    StreamGenerationTask,
    TaskError,
    TaskStatus,
    Worker,
    fork,
    note,
)
from scaffold_cpu.scaffolding.runtime.tracing.prefixes import SharedTexts
from scaffolding.scripted import GENERATION, Characters, Following, ScriptedWorker, answer
from support.replying import write_replying_model
from support.waiting import HANG_SECONDS, wait_until


def traced(*args, **kwargs):
    trace = answer(*args, **kwargs).trace.to_dict()
    assert json.loads(json.dumps(trace, allow_nan=False)) == trace
    return trace


def prompts(trace):
    """Each task's whole prompt, as docs/view.md says to rebuild it."""
    found = []
    for task in trace["tasks"]:
        start = ""
        if "base" in task:
            start = found[task["base"]] + trace["tasks"][task["base"]].get("output", "")
        found.append(start[: task.get("shared", 0)] + task.get("prompt", ""))
    return found


def column(trace, name):
    return [task.get(name) for task in trace["tasks"]]


def handling(task_class, handler):
    async def handle(worker, task):
        handler(task)
        return TaskStatus.SUCCESS

    return type("Handling", (Worker,), {"task_handlers": {task_class: handle}})()


def test_a_vote_has_a_branch_for_each_sample_and_its_prompt_once():
    prompt = "A long question. " * 50
    vote = MajorityVoteController(NativeGenerationController(), 3)
    trace = traced(vote, ScriptedWorker(["so 4", "it is 5", "or 5"]), prompt)

    assert [(b.get("parent"), b["path"], b["controller"]) for b in trace["branches"]] == [
        (None, [], "MajorityVoteController"),
        *((0, [index], "NativeGenerationController") for index in range(3)),
    ]
    assert column(trace, "branch") == [1, 2, 3]
    assert column(trace, "generated_tokens") == [4, 7, 4]
    assert prompts(trace) == [prompt] * 3
    assert json.dumps(trace).count(prompt) == 1
    assert (trace["status"], trace["chosen"], trace["output"]) == ("done", 1, "it is 5")
    assert trace["metadata"]["votes"] == [["5", 2], ["4", 1]]
    assert all(0 <= task["start"] <= task["end"] <= trace["end"] for task in trace["tasks"])


def test_a_reused_task_and_two_forks_in_a_row_have_entries_of_their_own():
    def twice(task):
        for prompt in ("first", "second"):
            task.input_str = prompt
            yield fork(NativeGenerationController(), [[task]])
        task.input_str = task.output_str = "changed afterwards"

    trace = traced(Following(twice), ScriptedWorker(["a", "bc"]))

    assert [branch["path"] for branch in trace["branches"]] == [[], [0], [0]]
    assert (prompts(trace), column(trace, "output")) == (["first", "second"], ["a", "bc"])
    assert column(trace, "generated_tokens") == [1, 2]


def test_a_stream_is_one_entry_whose_text_is_read_only_at_its_ends():
    class Watched(StreamGenerationTask):
        reads = 0

        def __getattribute__(self, name):
            Watched.reads += name in ("input_str", "output_str", "logprobs")
            return super().__getattribute__(name)

    class Endless:
        finished = False

        async def advance(self, task, num_tokens):
            task.output_str = "so far"

        async def cancel(self, task):
            pass

    class Streaming(ScriptedWorker):
        async def _start(self, task):
            return Endless()

    Streaming.register_task_handler(Watched, Streaming._step_stream)

    def reads(yields):
        Watched.reads = 0
        stream = Watched(GENERATION, input_str="go")
        (task,) = traced(Following(lambda _: [[stream]] * yields), Streaming([]))["tasks"]
        # The last yield is the runtime's, which cancels what a controller left open.
        assert (task["yields"], task["status"]) == (yields + 1, "cancelled")
        assert task["output"] == "so far"
        return Watched.reads

    assert reads(200) == reads(2)


def test_a_stream_that_has_ended_adds_nothing_when_yielded_again():
    stream = StreamGenerationTask(GENERATION, input_str="go", streaming_step=2)
    trace = traced(Following(lambda _: [[stream]] * 5), ScriptedWorker(["abcd"]))

    assert [(t["yields"], t["status"], t["output"]) for t in trace["tasks"]] == [
        (2, "done", "abcd")
    ]


def test_a_failed_request_shows_the_error_and_what_it_cancelled():
    worker = ScriptedWorker([None, ValueError("no room")])
    vote = MajorityVoteController(NativeGenerationController(), 2)
    with ScaffoldingLlm(vote, {GENERATION: worker}) as llm:
        result = llm.generate_async("q")
        with pytest.raises(ValueError):
            result.result(HANG_SECONDS)
    trace = pickle.loads(pickle.dumps(result)).trace.to_dict()

    assert (trace["status"], trace["error"]) == ("failed", "ValueError: no room")
    assert column(trace, "status") == ["cancelled", "failed"]
    assert [branch["status"] for branch in trace["branches"]] == ["failed", "cancelled", "failed"]


def test_a_caught_failure_keeps_none_of_the_tasks_earlier_output():
    def retry(task):
        yield [task]
        for tag in (GENERATION, "nobody"):
            task.worker_tag = tag
            with pytest.raises((OSError, TaskError)):
                yield [task]

    trace = traced(Following(retry), ScriptedWorker(["old", OSError("gone")]))

    assert column(trace, "output") == ["old", None, None]
    assert column(trace, "status") == ["done", "failed", "failed"]
    assert trace["status"] == "done"


def test_running_queued_and_aborted_requests_have_traces():
    worker = ScriptedWorker([None])
    with ScaffoldingLlm(NativeGenerationController(), {GENERATION: worker}, 1) as llm:
        running, queued = llm.generate_async("q"), llm.generate_async("r")
        wait_until(lambda: worker.seen)
        assert column(running.trace.to_dict(), "status") == ["running"]
        for result in (queued, running):
            result.abort()
            with pytest.raises(AbortedError):
                result.result(HANG_SECONDS)

    assert column(running.trace.to_dict(), "status") == ["cancelled"]
    assert (queued.trace.to_dict()["status"], queued.trace.to_dict()["tasks"]) == ("cancelled", [])


def test_any_scorers_scores_are_recorded_without_a_note():
    class ByLength(Controller):
        def process(self, tasks):
            self.scores = np.array([len(task.output_str) for task in tasks], dtype=np.float32)
            yield from ()

    best = BestOfNController(NativeGenerationController(), ByLength(), 3)
    trace = traced(best, ScriptedWorker(["a", "ccc", "bb"]))

    assert (column(trace, "score"), trace["chosen"]) == ([1, 3, 2], 1)


def test_a_reward_models_tasks_write_nothing_and_its_scores_go_to_the_samples():
    def judge(task):
        task.context_logits = np.array([[len(task.output_str)]])
        task.prefill_tokens += 9

    best = BestOfNController(NativeGenerationController(), NativeRewardController(), 2)
    reward = {NativeRewardController.WorkerTag.REWARD: handling(GenerationTask, judge)}
    trace = traced(best, ScriptedWorker(["a", "bb"]), "q:", workers=reward)

    assert column(trace, "score") == [1, 2, None, None]
    assert column(trace, "scoring") == [None, None, True, True]
    assert column(trace, "output") == ["a", "bb", None, None]
    assert column(trace, "prefill_tokens") == [0, 0, 9, 9]
    assert prompts(trace)[2:] == ["q:a", "q:bb"]


def test_the_steps_of_a_search_hang_on_each_other_and_have_their_scores():
    worker = ScriptedWorker(["x?", "ab", "c?", "de"])
    worker.tokenizer = Characters()
    stepwise = worker._generate

    async def generate(_, task):
        await stepwise(task)
        task.stop_reason = "\n\n" if len(task.input_tokens) == 2 else None

    worker.task_handlers = {GenerationTask: generate}
    beam = BeamSearchController(
        ConfidenceController(), Characters(), beam_width=1, samples_per_step=2
    )
    trace = traced(beam, worker, "q:")

    assert prompts(trace) == ["q:", "q:", "q:ab", "q:ab"]
    assert column(trace, "base") == [None, 0, 1, 1]
    scores = column(trace, "score")
    assert scores[0] < scores[1] and scores[2] < scores[3]


def test_notes_keep_their_data_as_it_was_and_mark_tasks():
    def noting(task):
        yield [task]
        seen = [1]
        note("so far", seen=seen, bar=float("inf"), kind=object)
        seen.append(2)
        note("too weak", task=copy.deepcopy(task), score=np.float32(0.5), pruned=True)
        note(task=GenerationTask(input_str="never", output_str="run"), score=2)

    trace = traced(Following(noting), ScriptedWorker(["a"]))

    assert [(n["text"], n.get("task"), n.get("data")) for n in trace["notes"]] == [
        ("so far", None, {"seen": [1], "bar": "inf", "kind": "<class 'object'>"}),
        ("too weak", 0, None),
        ("", None, {"score": 2}),
    ]
    assert (column(trace, "score"), column(trace, "pruned")) == ([0.5], [True])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"text": 3}, "must be a str"),
        ({"score": 1.0}, "give task="),
        ({"pruned": True}, "give task="),
        ({"task": [GenerationTask()]}, "one task"),
        ({"task": GenerationTask(), "score": "high"}, "must be a number"),
    ],
)
def test_a_bad_note_is_refused(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        note(**arguments)


def test_ids_without_a_tokenizer_are_shown_as_numbers():
    trace = traced(NativeGenerationController(), ScriptedWorker(["a"]), [17, 4])

    assert prompts(trace) == ["<17><4>"]


def test_a_servers_logprobs_are_matched_to_its_text():
    def reply(task):
        task.output_str = "it is"
        task.logprobs = [
            {"so": Logprob(-0.5, 1), "it": Logprob(-1.0, 2), "i": Logprob(-3.0, 3)},
            {" is": Logprob(float("-inf"), 1)},
        ]

    trace = traced(NativeGenerationController(), handling(GenerationTask, reply))

    assert column(trace, "logprobs") == [{"lengths": [2, 3], "values": [-1.0, -1000.0]}]


def test_a_tool_call_shows_its_arguments_and_result():
    call = MCPCallTask.create_mcptask("1", "add", {"a": 2}, GENERATION)
    tools = handling(MCPCallTask, lambda task: setattr(task, "result_str", "2"))
    trace = traced(Following(lambda _: [[call]]), tools)

    assert (prompts(trace), column(trace, "output")) == (['add({"a": 2})'], ["2"])


def test_a_trace_keeps_no_task_alive_and_each_dict_is_the_callers_own():
    tasks = []

    def remember(task):
        tasks.append(weakref.ref(task))
        yield [task]

    result = answer(Following(remember), ScriptedWorker(["a"]))
    gc.collect()
    result.trace.to_dict()["tasks"].clear()

    assert tasks[0]() is None
    assert column(result.trace.to_dict(), "output") == ["a"]


def test_a_result_pickled_without_a_trace_opens_with_an_empty_one():
    state = answer(NativeGenerationController(), ScriptedWorker(["a"])).__getstate__()
    del state["trace"]
    old = ScaffoldingResult.__new__(ScaffoldingResult)
    old.__setstate__(state)

    assert (old.outputs[0].text, old.trace.to_dict()["tasks"]) == ("a", [])
    assert old._repr_html_().startswith("<iframe")


def test_shared_texts_come_back_whole_and_hold_each_prefix_once():
    rng, shared, texts = random.Random(0), SharedTexts(), [""]
    for _ in range(300):
        base = rng.choice(texts)
        texts.append(base[: rng.randint(0, len(base))] + "".join(rng.choices("ab", k=5)))
    indices = [shared.add(text) for text in texts]

    assert ["".join(shared.pieces(index)) for index in indices] == texts
    prefixes = {text[:end] for text in texts for end in range(1, len(text) + 1)}
    assert sum(len(shared.pieces(index)[-1]) for index in indices) == len(prefixes)


@pytest.mark.parametrize("name", ["vote", "early-vote", "deepconf", "dynasor", "beam"])
def test_a_real_models_trace_accounts_for_every_token(llm, name):
    strategy = Strategy(name, samples=2, sampling_params={"max_tokens": 36})
    before = llm.stats()
    with ScaffoldingLlm(*strategy.build(CpuWorker(llm)), seed=1) as runtime:
        result = runtime.generate("Count: one, two,")
    trace, after = result.trace.to_dict(), llm.stats()

    assert sum(column(trace, "generated_tokens")) == result.generated_tokens > 0
    assert sum(column(trace, "prefill_tokens")) == after.prefill_tokens - before.prefill_tokens
    assert all(prompt.startswith("Count: one, two,") for prompt in prompts(trace))
    assert json.dumps(trace).count("Count: one, two,") == 1
    assert trace["chosen"] is not None


def test_a_recorded_seed_gives_the_sample_again(tiny_llm):
    workers = {GENERATION: CpuWorker(tiny_llm)}
    settings = {"max_tokens": 12, "temperature": 1.0}
    vote = MajorityVoteController(NativeGenerationController(settings), 2)
    with ScaffoldingLlm(vote, workers, seed=5) as runtime:
        task = runtime.generate("q").trace.to_dict()["tasks"][1]
    again = NativeGenerationController(settings | {"seed": task["seed"]})

    assert answer(again, workers[GENERATION], "q").outputs[0].text == task["output"]


def test_thinking_and_each_tokens_characters_are_marked(load, tmp_path):
    pieces = ["<think>", "hm 🙂", "</think>", "é yes"]
    worker = CpuWorker(load(write_replying_model(tmp_path, pieces)))
    sampler = NativeGenerationController({"num_logprobs": 1, "temperature": 0})
    (task,) = traced(sampler, worker, "q\n")["tasks"]

    assert task["output"][task["thinking"] :] == "é yes"
    assert task["logprobs"]["lengths"] == [*map(len, pieces), 0]


def test_a_chats_second_turn_continues_its_first(load, tmp_path):
    def talk(_):
        chat = ChatTask.create_from_prompt("hello")
        chat.worker_tag, chat.temperature = GENERATION, 0
        yield [chat]
        chat.add_message({"role": "user", "content": "again"})
        yield [chat]

    worker = CpuWorker(load(write_replying_model(tmp_path, ["Hi", " there"])))
    trace = traced(Following(talk), worker)

    assert column(trace, "output") == ["Hi there"] * 2
    assert column(trace, "prompt") == [
        "[user]\nhello\n\n[assistant]\n",
        "\n\n[user]\nagain\n\n[assistant]\n",
    ]
