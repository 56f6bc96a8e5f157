import asyncio
import copy
import gc
import logging
import pickle
import random
import sys
import traceback
import types
from dataclasses import fields, make_dataclass
from enum import Enum
from pathlib import Path

import pytest
from scaffold_cpu import EngineError, SamplingParams
from scaffold_cpu.scaffolding import (
    AbortedError,
    AssistantMessage,
    ChatTask,
    CpuWorker,
    DropKVCacheTask,
    GenerationTask,
    MajorityVoteController,
    NativeChatController,
    NativeGenerationController,
    OpenAIToolDescription,
    ScaffoldingLlm,
    StreamGenerationTask,
    TaskStatus,
    TokenizeTask,
    UserMessage,
)
from scaffolding.scripted import GENERATION, Following, answer, run
from support.waiting import HANG_SECONDS, wait_until, wait_until_idle

COUNTING = "1, 2, 3, 4,"


@pytest.fixture
def worker(llm):
    return CpuWorker(llm, sampling_params={"max_tokens": 8})


@pytest.fixture
def endless(llm):
    """A worker whose generations would take a long time to fill the context."""
    return CpuWorker(llm, sampling_params={"ignore_eos": True})


def is_idle(llm):
    stats = llm.stats()
    return (stats.running, stats.waiting, stats.kv_pages_in_use) == (0, 0, 0)


def test_a_task_gets_what_the_llm_gives_for_the_same_settings(worker, llm):
    settings = {"temperature": 0.9, "top_k": 30, "top_p": 0.9, "seed": 4, "presence_penalty": 0.5}
    task = run(worker, GenerationTask(input_str="Once upon", num_logprobs=2, **settings))

    params = SamplingParams(max_tokens=8, logprobs=2, **settings)
    expected = llm.generate("Once upon", params).outputs[0]
    assert (task.output_str, task.output_tokens) == (expected.text, expected.token_ids)
    assert task.logprobs == expected.logprobs
    assert task.cumulative_logprob == expected.cumulative_logprob
    assert (task.finish_reason, task.generated_tokens) == ("length", 8)
    assert task.input_tokens is None
    assert pickle.loads(pickle.dumps(task)) == task


def test_custom_params_beat_task_fields_which_beat_the_workers(endless):
    endless.sampling_params.max_tokens = 2
    tasks = [
        GenerationTask(input_str="a"),
        GenerationTask(input_str="a", max_tokens=3),
        GenerationTask(input_str="a", max_tokens=3, custom_sampling_params={"max_tokens": 4}),
    ]
    run(endless, *tasks)

    assert [len(task.output_tokens) for task in tasks] == [2, 3, 4]


def test_stop_echo_and_logit_bias_are_honoured(worker, llm):
    (cat,) = llm.tokenizer.encode(" cat")
    stopped = GenerationTask(input_str=COUNTING, stop="6")
    echoed = GenerationTask(input_str=COUNTING, echo=True, max_tokens=2)
    biased = GenerationTask(input_str=COUNTING, logit_bias={str(cat): 100}, max_tokens=2)
    run(worker, stopped, echoed, biased)

    assert (stopped.output_str, stopped.finish_reason, stopped.stop_reason) == (" 5, ", "stop", "6")
    assert (echoed.output_str, echoed.generated_tokens) == (COUNTING + " 5", 2)
    assert biased.output_str == " cat cat"


def test_the_tokenizer_can_be_skipped_in_both_directions(worker, llm):
    ids = llm.tokenizer.encode(COUNTING)
    from_ids = GenerationTask(
        input_str="ignored", input_tokens=ids, skip_tokenizer=True, skip_detokenizer=True
    )
    from_text = GenerationTask(input_str=COUNTING, input_tokens=[5])
    run(worker, from_ids, from_text)

    assert from_ids.output_str is None
    assert from_ids.output_tokens == from_text.output_tokens


def test_one_worker_and_one_task_serve_two_event_loops(worker):
    task = run(worker, GenerationTask(input_str=COUNTING, max_tokens=2))
    task.input_str += task.output_str + ","

    assert run(worker, task).output_str == " 6"


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 4}, "best_of"),
        ({"n": 2}, "n must be 1"),
        ({"temperature": -1}, "temperature"),
        ({"seed": "x"}, "seed"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"custom_sampling_params": {"beam_width": 2}}, "beam_width"),
        ({"skip_tokenizer": True}, "input_tokens"),
    ],
)
def test_a_setting_that_cannot_be_honoured_fails_the_vote_by_name(endless, settings, named):
    controller = MajorityVoteController(NativeGenerationController(settings), 3)

    with pytest.raises(ValueError, match=named):
        answer(controller, endless)
    wait_until_idle(endless.llm)


def test_a_controller_can_set_any_field_and_leaves_the_callers_dict_alone(worker):
    settings = {"stop": ["7"], "ignore_eos": True, "presence_penalty": 0.5, "min_p": 0.2, "tpo": 1}
    original = copy.deepcopy(settings)
    with pytest.warns(UserWarning, match="'tpo'"):
        controller = NativeGenerationController(settings)
    task = GenerationTask(presence_penalty=0.25)
    list(controller.process([task]))
    task.stop.append("8")

    assert settings == original
    assert worker.convert_task_params(task) == SamplingParams(
        max_tokens=8, stop=["7", "8"], ignore_eos=True, presence_penalty=0.25, min_p=0.2
    )


def test_sixteen_tasks_compute_their_prompt_once_and_children_reuse_their_outputs(worker, llm):
    prompt = random.Random(16).choices(range(100, 40000), k=500)
    settings = {"temperature": 1.0, "ignore_eos": True}
    page = llm.model_info.kv_page_tokens
    tasks = [
        GenerationTask(input_tokens=prompt, seed=seed, max_tokens=page + 4, **settings)
        for seed in range(16)
    ]

    start = llm.stats()
    run(worker, *tasks)
    middle = llm.stats()
    run(
        worker,
        *(GenerationTask(input_tokens=prompt + t.output_tokens, max_tokens=1) for t in tasks),
    )
    end = llm.stats()

    assert middle.prefill_tokens - start.prefill_tokens <= 500 + 16
    assert end.cached_tokens - middle.cached_tokens > 16 * 500


def test_a_stream_advances_by_exactly_its_step_and_ends_as_a_plain_task_does(worker):
    plain = run(worker, GenerationTask(input_str=COUNTING, num_logprobs=1))
    fresh = GenerationTask(input_str=COUNTING, num_logprobs=1)
    stream = StreamGenerationTask.create_from_generation_task(fresh, 3)

    lengths = []
    while not stream.end_flag:
        run(worker, stream)
        lengths.append((len(stream.output_tokens), len(stream.logprobs)))

    assert lengths == [(3, 3), (6, 6), (8, 8)]
    assert (stream.output_str, stream.logprobs) == (plain.output_str, plain.logprobs)
    assert run(worker, stream).generated_tokens == 8


def test_a_stream_runs_between_yields_and_a_cancel_frees_it(endless):
    before = endless.llm.stats().generated_tokens
    stream = run(endless, StreamGenerationTask(input_str="a", streaming_step=0))
    assert not stream.end_flag
    shown = stream.output_tokens
    wait_until(lambda: endless.llm.stats().generated_tokens - before > len(shown) + 5)
    assert copy.deepcopy(stream).request_handle is None

    stream.cancel_flag = True
    run(endless, stream)

    assert stream.end_flag and stream.output_tokens == shown
    assert is_idle(endless.llm)
    assert stream.generated_tokens == endless.llm.stats().generated_tokens - before < 8000


def test_a_dropped_stream_task_stops_generating(endless):
    before = endless.llm.stats().generated_tokens
    run(endless, StreamGenerationTask(input_str="a"))
    gc.collect()

    wait_until_idle(endless.llm)
    assert endless.llm.stats().generated_tokens - before < 8000


@pytest.mark.parametrize("task_cls", [GenerationTask, StreamGenerationTask])
def test_every_step_but_the_last_leaves_a_snapshot(worker, task_cls):
    task = task_cls(input_str=COUNTING, max_tokens=4, streaming_output_flag=True)
    task.streaming_step = 10
    run(worker, task)

    assert [output.text for output in task.streaming_output_list] == [" ", " 5", " 5,"]


def test_aborting_a_vote_frees_the_engine_and_counts_what_was_spent(endless):
    before = endless.llm.stats().generated_tokens
    controller = MajorityVoteController(NativeGenerationController(), 4)
    with ScaffoldingLlm(controller, {GENERATION: endless}) as llm:
        result = llm.generate_async("a")
        wait_until(lambda: endless.llm.stats().generated_tokens > before + 8)
        result.abort()
        with pytest.raises(AbortedError):
            result.result(timeout=HANG_SECONDS)

        assert is_idle(endless.llm)
        assert result.generated_tokens == endless.llm.stats().generated_tokens - before


def test_a_chat_task_gains_a_reply_and_token_counts_each_turn(worker, llm):
    task = run(worker, ChatTask.create_from_prompt("Name a colour.", ["Be brief."]))
    task.add_message(UserMessage("Another."))
    expected = llm.chat(task.messages_to_dict_content(), SamplingParams(max_tokens=8))
    run(worker, task, DropKVCacheTask(task, GENERATION))

    assert [m.role for m in task.messages] == ["system", "user", "assistant", "user", "assistant"]
    assert task.last_assistant_content() == task.output_str == expected.outputs[0].text
    assert task.prompt_tokens_num == len(expected.prompt_token_ids)
    assert task.completion_tokens_num == len(expected.outputs[0].token_ids)


def test_tools_go_into_the_prompt(worker):
    tool = OpenAIToolDescription("add", "Adds numbers.", {"a": {"type": "number"}})
    tasks = [ChatTask.create_from_prompt("Hi", tools=tools) for tools in ([tool], None)]
    for task in tasks:
        task.max_tokens = 1

    run(worker, *tasks)

    assert tasks[0].prompt_tokens_num > tasks[1].prompt_tokens_num


def test_the_chat_controller_answers_the_original_task(worker, llm):
    result = answer(NativeChatController({"max_tokens": 5}), worker, "Hi")

    expected = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=5))
    assert result.outputs[0].text == expected.outputs[0].text != ""


def test_a_long_text_is_tokenised_like_a_short_one(tiny_llm):
    task = GenerationTask(input_str="ab" * 2100, max_tokens=1, echo=True)
    counted = TokenizeTask(content=task.input_str)
    run(CpuWorker(tiny_llm), task, counted)

    assert len(task.output_tokens) - 1 == counted.token_count == 4200


def test_upstreams_own_classes_are_answered_in_kind(worker, monkeypatch):
    module = types.ModuleType("their_tasks")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    ours_only = {"custom_sampling_params", "cumulative_logprob", "generated_tokens", "stop_reason"}
    for ours in (GenerationTask, ChatTask, AssistantMessage):
        layout = [(f.name, f.type, copy.copy(f)) for f in fields(ours) if f.name not in ours_only]
        theirs = make_dataclass(ours.__name__, layout)
        theirs.__module__ = module.__name__
        setattr(module, ours.__name__, theirs)
    module.TaskStatus = Enum("TaskStatus", {"SUCCESS": "success"})
    task = module.GenerationTask(input_str=COUNTING, max_tokens=2)
    chat = module.ChatTask(messages=[UserMessage("Hi")])

    assert asyncio.run(worker.run_task(task)) is module.TaskStatus.SUCCESS
    assert asyncio.run(worker.run_task(chat)) is module.TaskStatus.SUCCESS
    assert task.output_str == " 5"
    assert type(chat.messages[-1]) is module.AssistantMessage


def test_a_subclass_of_a_task_needs_its_own_handler(worker):
    class Special(GenerationTask):
        pass

    assert asyncio.run(worker.run_task(Special())) is TaskStatus.WORKER_NOT_SUPPORTED


def test_a_worker_shuts_down_only_a_model_that_it_loaded(tiny_llm, tiny_dir, caplog):
    with caplog.at_level(logging.INFO):
        owner = CpuWorker.init_with_new_llm(tiny_dir, backend="pytorch", max_batch_size=2)
    for worker in (owner, owner, CpuWorker(tiny_llm)):
        worker.shutdown()

    assert "backend" in caplog.text
    assert is_idle(tiny_llm)
    with pytest.raises(EngineError):
        answer(NativeGenerationController(), owner)
    with pytest.raises(ValueError, match="num_threads"):
        CpuWorker(tiny_llm, num_threads=1)


def test_a_task_learns_about_its_request_and_equal_tasks_stay_equal(tiny_llm):
    worker, prompt = CpuWorker(tiny_llm), "A prompt that the second task finds in the cache."
    first, second = (
        run(worker, GenerationTask(input_str=prompt, max_tokens=3, ignore_eos=True))
        for _ in range(2)
    )

    assert first.usage_prompt_tokens == len(tiny_llm.tokenizer.encode(prompt))
    assert first.usage_completion_tokens == 3
    assert 0 < first.ttft_s <= first.latency_s
    assert first.request_id != second.request_id
    assert first == second


def test_a_task_that_scores_only_an_ending_takes_the_rest_from_the_cache(load, tiny_dir):
    worker, question = CpuWorker(load(tiny_dir)), "Which of these is a bird? The answer is "

    def scored(ending, first):
        task = GenerationTask(input_str=question + ending, max_tokens=1, logits_from=first)
        task.return_context_logits = True
        return run(worker, task)

    scored("cat", None)
    ending, whole = scored("owl", -4), scored("owl", None)

    assert ending.prefill_tokens == 4
    assert ending.context_logits.tolist() == whole.context_logits[-4:].tolist()


@pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_task_can_ask_for_a_penalty_of_0_and_for_no_stop(tiny_llm, copied):
    defaults = {
        "frequency_penalty": 0.5,
        "presence_penalty": 0.5,
        "stop": ["x"],
        "ignore_eos": True,
    }
    chosen = {"frequency_penalty": 0.0, "presence_penalty": 0, "stop": [], "ignore_eos": False}
    worker = CpuWorker(tiny_llm, sampling_params=defaults)

    for given, expected in (({}, defaults), (chosen, chosen)):
        for sampler in (NativeGenerationController(), NativeGenerationController(defaults)):
            (task,) = next(sampler.process([copied(GenerationTask(**given))]))
            params = worker.convert_task_params(task)
            assert {name: getattr(params, name) for name in defaults} == expected


def test_unset_fields_still_read_as_upstreams_defaults(tiny_llm):
    task = GenerationTask()
    assert (task.frequency_penalty, task.stop) == (0.0, [])

    task.stop.append("y")
    task.presence_penalty += 0.25

    params = CpuWorker(tiny_llm).convert_task_params(task)
    assert (params.stop, params.presence_penalty) == (["y"], 0.25)


@pytest.mark.parametrize("stream", [False, True])
def test_a_yielded_task_reaches_the_engine_in_few_frames(load, tiny_dir, tmp_path, stream):
    llm, depths = load(tiny_dir, sample_store=tmp_path / "samples.sqlite"), []
    native = llm.router.engine.inner

    class Counting:
        def __getattr__(self, name):
            if name == "submit":
                depths.append(
                    sum(
                        "/scaffold_cpu/" in Path(each.filename).as_posix()
                        and each.name != "run_loop"
                        for each in traceback.extract_stack()
                    )
                )
            return getattr(native, name)

    llm.router.engine.inner = Counting()
    kind = StreamGenerationTask if stream else GenerationTask
    answer(Following(lambda _: [[kind(GENERATION, input_str="a", max_tokens=1)]]), CpuWorker(llm))

    assert 0 < depths[0] <= 8
