"""Every method and `ask` take their answers from the reply of a model that thinks."""

import json
import pickle

import pytest
from scaffold_cpu import RequestError, SamplingParams
from scaffold_cpu.cli import main
from scaffold_cpu.hub.location import advised_sampling
from scaffold_cpu.scaffolding import (
    BestOfNController,
    CpuWorker,
    DynasorController,
    GenerationTask,
    NativeGenerationController,
    ScaffoldingLlm,
    ScaffoldingOutput,
    Strategy,
    StreamGenerationTask,
)
from scaffold_cpu.scaffolding.methods.strategy import STRATEGY_NAMES
from scaffolding.scripted import Characters, Following, ScriptedWorker, answer, run
from support.checkpoints import write_json
from support.replying import write_replying_model
from support.thinking import MUSINGS, REPLY, write_thinking_model


@pytest.fixture(scope="module", params=[False, True], ids=["plain markers", "special markers"])
def thinker(request, tmp_path_factory):
    return write_thinking_model(tmp_path_factory.mktemp("thinker"), special_markers=request.param)


@pytest.fixture
def ask(thinker, capsys):
    def ask(*options):
        assert main(["ask", "Q", "--model", str(thinker), *options]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in options else out

    return ask


@pytest.mark.filterwarnings("ignore:the samples are copies")
@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
def test_each_method_stops_and_answers_in_the_reply(ask, strategy):
    report = ask("--strategy", strategy, "--max-thinking-tokens", "20", "--stop", "Task:", "--json")

    assert (report["answer"], report["reply"]) == ("7", "".join(REPLY[:-1]))
    assert report["thinking"].count("Task:") == 6


def test_the_default_limits_give_an_answer_with_the_thinking_apart(ask):
    out = ask("--strategy", "greedy")

    assert out.startswith("Thinking:\n  | Maybe")
    assert out.count("Maybe") == 341
    assert f"\n\n{REPLY[0]}" in out and "Answer: 7" in out


def test_no_think_reaches_the_template(ask):
    report = ask("--strategy", "greedy", "--no-think", "--json")

    assert (report["thinking"], report["answer"]) == ("", "7")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("strategy", ["greedy", "vote", "best-of-n", "beam"])
def test_when_all_are_cut_off_in_thought_there_is_no_answer_but_advice(ask, strategy):
    out = ask("--strategy", strategy, "--max-tokens", "9")

    assert "Answer: none" in out and "raise --max-tokens" in out


def test_white_space_alone_cuts_the_thinking_of_a_task_into_steps(thinker):
    with CpuWorker(thinker, sampling_params={"max_thinking_tokens": 4}) as worker:
        step, whole = (run(worker, GenerationTask(input_str="Q:", stop=s)) for s in ("\n", "Task:"))

    assert step.output_str == f"<think>{MUSINGS[0]} Task: check."
    assert whole.create_scaffolding_output().reply == "".join(REPLY[:-1])


def test_a_sample_ends_at_the_answer_line_of_its_reply(thinker):
    with CpuWorker(
        thinker, sampling_params={"max_thinking_tokens": 8, "stop_line": r"#### \d"}
    ) as worker:
        output = run(worker, GenerationTask(input_str="<think>")).create_scaffolding_output()

    assert (output.reply, output.finish_reason) == ("".join(REPLY[:2]), "stop")


@pytest.mark.parametrize("name", ["beam", "particles", "mcts"])
def test_a_search_ends_at_a_line_that_spans_its_steps(tmp_path, name):
    model = write_replying_model(tmp_path, ["x =", " f(4", ")\nmore", " text"])
    strategy = Strategy(name, samples=2, options={"max_step_tokens": 1})
    with (
        CpuWorker(model, sampling_params={"stop_line": r"^x = f\(4\)$"}) as worker,
        ScaffoldingLlm(*strategy.build(worker)) as llm,
    ):
        output = llm.generate("\n").outputs[0]

    assert (output.text, output.finish_reason) == ("x = f(4)", "stop")


def test_a_tasks_flag_may_be_0(tiny_llm):
    task = GenerationTask(input_str="a", max_tokens=1, ignore_eos=0, return_context_logits=0)
    assert run(CpuWorker(tiny_llm), task).context_logits is None


@pytest.mark.parametrize("pattern", ["(", 7])
def test_a_stop_line_that_is_no_pattern_is_refused(tiny_llm, pattern):
    with pytest.raises(RequestError, match="stop_line"):
        tiny_llm.generate("a", SamplingParams(stop_line=pattern))


def test_best_of_n_prefers_any_reply_to_a_better_score_without_one():
    def score(task):
        scorer.scores = [9, 1]
        yield []

    scorer = Following(score)
    best = BestOfNController(NativeGenerationController(), scorer, 2)
    best.clone = lambda: best

    assert answer(best, ScriptedWorker(["<think>2", "<think></think>3"])).outputs[0].reply == "3"


def test_dynasor_closes_the_thinking_to_probe_and_to_answer():
    worker = ScriptedWorker(lambda task: "5}" if task.input_tokens else "<think>" + "a" * 99)
    chain = DynasorController(NativeGenerationController(), Characters(), chunk_size=10)

    output = answer(chain, worker).outputs[0]

    assert (
        Characters()
        .decode(worker.seen[1].input_tokens)
        .endswith(f"aaa\n</think>\n\n{output.reply[:-2]}")
    )
    assert output.reply == "So the final answer is \\boxed{5}"


@pytest.mark.parametrize(("opening", "length"), [("<think>", 3 * 96), ("Surely ", 3 * 32)])
def test_dynasor_probes_less_often_while_the_model_thinks(opening, length):
    worker = ScriptedWorker(lambda task: "5}" if task.input_tokens else opening + "a" * 999)

    output = answer(DynasorController(NativeGenerationController(), Characters()), worker).outputs[
        0
    ]

    assert output.text.index("\n") == length


def test_the_lists_that_a_controller_has_kept_of_a_stream_do_not_grow(tiny_llm):
    kept = []

    def steps(task):
        vars(task).update(ignore_eos=True, max_tokens=30, num_logprobs=0)
        stream = StreamGenerationTask.create_from_generation_task(task, 1)
        while not stream.end_flag:
            yield [stream]
            kept.append(stream.logprobs)
            stream.output_tokens[0] = -1
        task.output_tokens = stream.output_tokens

    assert answer(Following(steps), CpuWorker(tiny_llm)).outputs[0].token_ids[0] == -1
    assert list(map(len, kept)) == list(range(1, 31))


def test_streamed_outputs_are_the_text_so_far(tiny_llm):
    task = GenerationTask(input_str="a", max_tokens=9, ignore_eos=True, streaming_output_flag=True)

    run(CpuWorker(tiny_llm), task)

    for length, output in enumerate(task.streaming_output_list, 1):
        assert task.output_str.startswith(output.text)
        expected = ScaffoldingOutput(output.text, task.output_tokens[:length])
        assert output == expected == pickle.loads(pickle.dumps(output))
    assert length == 8


def test_a_task_counts_the_prompt_tokens_that_it_computed_and_reused(load, tiny_dir):
    worker, task = CpuWorker(load(tiny_dir)), GenerationTask(input_str="a" * 50, max_tokens=1)

    run(worker, run(worker, task))

    assert (task.prefill_tokens, task.cached_tokens) == (51, 49)


def test_the_models_advice_applies_where_the_user_gives_none(checkpoint, capsys):
    folder = checkpoint()
    advice = {"temperature": 0.6, "top_k": 1}
    write_json(folder / "generation_config.json", advice | {"max_length": 20})

    def votes(*options):
        main(["ask", "Q", "--model", str(folder), "--max-tokens", "8", "--json", *options])
        return len(json.loads(capsys.readouterr().out)["metadata"]["votes"])

    assert advised_sampling(folder, None) == advice
    with pytest.warns(UserWarning, match="copies of one greedy"):
        assert votes() == 1
    assert votes("--top-k", "0", "--seed", "0") > 1
    assert SamplingParams().temperature is None
    write_json(folder / "generation_config.json", advice | {"do_sample": False})
    assert advised_sampling(folder, None) == {}
