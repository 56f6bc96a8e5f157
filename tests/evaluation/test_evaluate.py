"""`evaluate` from Python: samples, curves, cost, thinking and resuming."""

import json
import shutil
from dataclasses import replace
from datetime import datetime

import pytest
from scaffold_cpu.evaluation import evaluate, plan, read_run
from support.checkpoints import random_weights, write_checkpoint, write_json
from support.thinking import write_thinking_model
from support.vocabularies import CHAT_TEMPLATE, byte_ids

ROWS = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(4, 8)]
# One digit and no more, so that the random model's samples often agree, and are often right.
DIGITS = {"max_tokens": 1, "logit_bias": dict.fromkeys(byte_ids("5678"), 50.0), "temperature": 2.0}
JUDGED = """
import numpy
from scaffold_cpu.scaffolding import Controller, GenerationTask

class Judged(Controller):
    def process(self, tasks):
        yield tasks
        yield [GenerationTask(input_str="Judge: " + "x" * 500, max_tokens=1, worker_tag="judge")]
        tasks[0].customized_result_fields.update(scores=numpy.ones(2), odd={(1, 2): float("nan")})

def make(worker, sampling_params):
    from scaffold_cpu.scaffolding import CpuWorker
    return Judged(), {None: worker, "judge": CpuWorker(MODEL)}
"""


@pytest.fixture
def digits(tiny_dir):
    return lambda **options: evaluate(ROWS, tiny_dir, sampling_params=DIGITS, **options)


@pytest.fixture
def model(tiny_dir, tmp_path):
    """A copy that the test may edit."""
    return shutil.copytree(tiny_dir, tmp_path / "model")


@pytest.fixture
def resume(model, tmp_path):
    def run(limit, max_tokens=8, **options):
        options |= {
            "sampling_params": {"max_tokens": max_tokens, "ignore_eos": True},
            "grader": "word",
        }
        return evaluate(ROWS, model, output=tmp_path / "run", limit=limit, **options)

    return run


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return write_thinking_model(tmp_path_factory.mktemp("thinker"))


@pytest.mark.parametrize("strategy", ["vote", "best-of-n"])
def test_a_curve_costs_its_largest_count_and_every_sample_is_kept(digits, strategy, tmp_path):
    output = tmp_path / "run"
    report = digits(strategy=strategy, samples=[8, 1, 2], output=output, sample_store=None)

    assert report.generated_tokens == report.summary.tokens == 8 * len(ROWS)
    assert [(p.samples, p.tokens_per_problem) for p in report.curve] == [(1, 1), (2, 2), (8, 8)]
    samples = [sample for result in report.run.results for sample in result.samples]
    assert [sample.branch for sample in samples] == [[n] for n in range(8)] * len(ROWS)
    share = sum(sample.correct for sample in samples) / len(samples)
    assert 0 < share < 1
    assert [report.curve[0].accuracy, report.curve[0].pass_at_k] == pytest.approx([share, share])
    assert report.curve[-1].accuracy == report.summary.accuracy
    assert (report.summary.truncated, report.summary.truncated_samples) == (4, 32)
    assert sorted(read_run(output).results, key=lambda each: each.index) == report.run.results


def test_the_samples_explain_the_controllers_choice(digits):
    for result in digits(strategy="vote", samples=8).run.results:
        winners = [sample for sample in result.samples if sample.group == 0]
        assert [winners[0].answer, len(winners)] == result.metadata["votes"][0]
        assert len(result.trace["tasks"]) == 8
    for result in digits(strategy="best-of-n", samples=8).run.results:
        assert max(result.samples, key=lambda sample: sample.score).text == result.text


@pytest.mark.parametrize("strategy", ["early-vote", "beam"])
def test_other_methods_run_each_count(digits, strategy):
    apart = [digits(strategy=strategy, samples=count).curve[0] for count in (1, 3, 4)]
    assert digits(strategy=strategy, samples=[1, 3, 4]).curve == apart


def test_the_probes_of_dynasor_and_the_steps_of_a_search_are_no_samples(tiny_dir):
    options = {"sampling_params": {"max_tokens": 70, "ignore_eos": True}, "samples": 2, "limit": 1}
    options["grader"] = "word"
    (probed,) = evaluate(ROWS, tiny_dir, strategy="dynasor", **options).run.results
    assert [sample.tokens for sample in probed.samples] == [70, 70] and probed.tokens > 140
    (searched,) = evaluate(ROWS, tiny_dir, strategy="beam", **options).run.results
    assert [sample.text for sample in searched.samples] == [searched.text]


def test_a_finished_pool_gives_other_counts_without_its_model(digits, tmp_path, monkeypatch):
    digits(strategy="vote", samples=4, output=tmp_path / "run")
    monkeypatch.delattr("scaffold_cpu.LLM.__init__")
    report = digits(strategy="vote", samples=[1, 2, 4], output=tmp_path / "run")
    assert (
        [point.samples for point in report.curve] == read_run(tmp_path / "run").counts == [1, 2, 4]
    )


def test_counts_that_were_not_run_are_refused(digits, tmp_path):
    digits(strategy="early-vote", samples=[1, 4], output=tmp_path / "run")
    with pytest.raises(ValueError, match=r"samples was \[1, 4\] and is now \[2, 4\]"):
        digits(strategy="early-vote", samples=[2, 4], output=tmp_path / "run")


def test_a_judges_prompt_is_counted_and_any_metadata_is_kept(tiny_dir, tmp_path):
    (tmp_path / "own.py").write_text(JUDGED.replace("MODEL", repr(str(tiny_dir))))
    options = {"strategy": f"{tmp_path / 'own.py'}:make", "sampling_params": {"max_tokens": 4}}
    summary = evaluate(ROWS[:1], tiny_dir, output=tmp_path / "run", **options).summary

    assert summary.prefill_tokens == summary.prompt_tokens + len("Judge: ") + 500
    assert summary.total_samples == 1
    (result,) = read_run(tmp_path / "run").results
    assert result.metadata == {"scores": [1, 1], "odd": {"(1, 2)": "nan"}}


def test_only_the_reply_is_graded(thinker):
    rows = [{"question": "?", "answer": answer} for answer in (7, 3)]
    for options in ({"sampling_params": {"max_thinking_tokens": 5}}, {"think": False}):
        results = evaluate(rows, thinker, **options).run.results
        assert [(each.answer, each.correct) for each in results] == [("7", True), ("7", False)]
        assert ("Maybe" in results[0].text) == ("think" not in options)


@pytest.mark.filterwarnings("ignore:every sample ended")
@pytest.mark.parametrize("strategy", ["greedy", "vote"])
def test_a_sample_that_ends_in_its_thinking_has_no_answer(thinker, strategy, caplog):
    rows = [{"question": "?", "answer": 3}]
    report = evaluate(rows, thinker, strategy=strategy, sampling_params={"max_tokens": 6})
    assert (report.run.results[0].answer, report.curve[0].pass_at_k) == ("", 0)
    assert report.summary.samples_ended_in_thinking == report.summary.total_samples
    assert "raise --max-tokens" in caplog.text


def test_a_template_gets_a_fixed_date_which_the_file_keeps(model, resume, monkeypatch):
    (model / "chat_template.jinja").write_text("{{ strftime_now('%B %Y') }}" + CHAT_TEMPLATE)
    first = resume(1).run
    assert datetime.fromisoformat(first.settings["date"]) == datetime(2026, 1, 1)
    monkeypatch.setattr(plan, "_DATE", "2027-05-05")
    results = resume(2).run.results
    assert results[0].prompt_tokens == results[1].prompt_tokens
    assert "January 2026" in json.dumps(results[1].trace)


def test_the_models_advice_is_used_and_resuming_takes_it_from_the_file(model, resume):
    write_json(model / "generation_config.json", {"temperature": 0.6, "top_k": 20})
    settings = resume(1, strategy="vote", samples=2).run.settings
    assert (settings["temperature"], settings["top_k"], settings["top_p"]) == (0.6, 20, 0.95)
    write_json(model / "generation_config.json", {"temperature": 0.1})
    assert resume(2, strategy="vote", samples=2).run.settings == settings


@pytest.mark.filterwarnings("ignore:every sample ended")
def test_a_version_1_file_of_a_thinking_model_with_advice_resumes(thinker, tmp_path, caplog):
    model, output = shutil.copytree(thinker, tmp_path / "model"), tmp_path / "run"
    write_json(model / "generation_config.json", {"temperature": 0.6, "top_k": 20})
    options = {"strategy": "vote", "sampling_params": {"max_thinking_tokens": 1}}
    (result,) = evaluate(ROWS, model, limit=1, samples=2, **options).run.results
    settings = {"model": str(model), "quantization": "auto", "strategy": "vote", "samples": 2}
    settings |= {"prompt_template": "{question}", "raw": False, "seed": 0, "max_tokens": 512}
    settings |= {"temperature": 0.7, "top_p": 0.95}
    header = {"format": "scaffold-cpu-eval", "version": 1, "settings": settings}
    line = json.dumps(dict(list(vars(result).items())[:11]))
    output.write_text(f"{json.dumps(header)}\n{line}\n")

    options = {"strategy": "vote", "prompt_template": "{question}", "output": output}
    report = evaluate(ROWS, model, limit=2, samples=[1, 2], **options)

    assert output.read_text().splitlines()[1] == line
    assert [sample.tokens for sample in report.run.results[1].samples] == [512, 512]
    assert [(point.samples, point.pass_at_k) for point in report.curve] == [(2, None)]
    assert "kept no samples" in caplog.text
    assert evaluate(ROWS, model, limit=2, samples=2, **options).summary == report.summary


@pytest.mark.parametrize("limit", [1, 2], ids=["finished", "unfinished"])
def test_other_weights_at_the_same_path_are_refused(model, resume, tmp_path, limit):
    resume(1)
    before = (tmp_path / "run").read_bytes()
    write_checkpoint(model, weights=random_weights(seed=1))
    with pytest.raises(ValueError, match="whose weights differed"):
        resume(limit)
    assert (tmp_path / "run").read_bytes() == before


@pytest.mark.parametrize("fact", ["isa", "arithmetic"])
def test_other_arithmetic_or_another_instruction_set_gets_a_warning(resume, tmp_path, caplog, fact):
    now, path = resume(1).run.engine[fact], tmp_path / "run"
    resume(2)
    assert not caplog.text
    path.write_text(path.read_text().replace(f'"{fact}": "{now}"', f'"{fact}": "other"', 1))
    assert resume(3).summary.problems == 3
    assert f"{fact} was 'other'" in caplog.text


def test_a_kv_cache_may_change_unless_it_would_cut_samples(resume, tiny_llm, tmp_path):
    small, ample = (tiny_llm.model_info.kv_page_bytes * pages for pages in (4, 16))
    assert resume(1, 100).summary.tokens == 100
    assert resume(2, 100, kv_cache_bytes=ample).summary.tokens == 200
    with pytest.raises(ValueError, match="this one holds 128 tokens"):
        resume(3, 100, kv_cache_bytes=small)

    (tmp_path / "run").unlink()
    assert resume(1, 100, kv_cache_bytes=small).summary.tokens < 100
    with pytest.raises(ValueError, match="held 128 tokens"):
        resume(2, 100)
    assert resume(2, 100, kv_cache_bytes=small).summary.problems == 2


def test_a_repeated_run_generates_nothing_and_more_samples_cost_only_themselves(digits):
    first, again = (digits(strategy="vote", samples=4) for _ in range(2))
    assert (first.generated_tokens, first.replayed_tokens) == (16, 0)
    assert (again.generated_tokens, again.replayed_tokens) == (0, 16)
    assert replace(again.summary, seconds=0) == replace(first.summary, seconds=0)
    assert digits(strategy="vote", samples=6).generated_tokens == 8
    assert digits(strategy="vote", samples=4, sample_store=None).generated_tokens == 16


def test_a_users_grader_needs_no_reference(tiny_dir):
    rows = [{"question": "Any digit?", "allowed": allowed} for allowed in ("5678", "0")]
    options = {"sampling_params": DIGITS, "strategy": "vote", "samples": [1, 2]}
    report = evaluate(rows, tiny_dir, grader=lambda row, text: text in row["allowed"], **options)
    assert [point.accuracy for point in report.curve] == [0.5, 0.5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": []}, "at least one count"),
        ({"strategy": "vote", "samples": [0, 2]}, "samples"),
        ({"strategy": "vote", "samples": "1,2"}, "samples"),
        ({"samples": [1, 2]}, "greedy cannot use samples"),
        ({"limit": 0}, "limit"),
        ({"seed": 1, "sampling_params": {"seed": 2}}, "differ"),
        ({"raw": True, "think": False}, "--raw skips"),
        ({"ray_address": "localhost:1"}, "needs replicas"),
        (
            {"output": "same", "sample_store": "./same"},
            "both the results file and the sample store",
        ),
        ({"temperature": 0.5}, "temperature"),
    ],
)
def test_mistakes_name_their_cause(tiny_dir, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        evaluate(ROWS, tiny_dir, **options)


@pytest.mark.filterwarnings("ignore:neither yes nor no")
@pytest.mark.parametrize("strategy", ["best-of-n", "mcts"])
def test_a_curve_counts_what_the_scorer_computed(digits, strategy):
    options = {"strategy": strategy, "options": {"scorer": "judge"}, "sample_store": None}
    one, four = (digits(samples=n, enable_prefix_caching=False, **options) for n in (1, [1, 4]))

    assert four.run.name == f"{strategy} of 4, by judge"
    assert all(0 < each.scoring_tokens < each.prefill_tokens for each in four.run.results)
    small, large = (point.computed_per_problem * len(ROWS) for point in four.curve)
    assert large == four.summary.tokens + four.summary.prefill_tokens
    # A pool's estimate keeps all of the generator's prefill, which a cache would make one prompt.
    extra = 3 * one.summary.prompt_tokens if strategy == "best-of-n" else 0
    assert small == one.summary.tokens + one.summary.prefill_tokens + extra


def test_the_mapping_is_printed_before_the_model_runs_and_kept(tiny_dir, tmp_path, capsys):
    rows = [
        {"question": "Metal?\x1b", "options": ["air", "tin"], "answer": "tin", "code": "secret"},
        *ROWS,
    ]
    limit = {"max_tokens": 1}
    evaluate(rows, tiny_dir, sampling_params=limit, output=tmp_path / "run", progress=True)

    assert capsys.readouterr().err.splitlines()[:9] == [
        "4 rows with question: 'question'; answer: 'answer'",
        "1 row with question: 'question'; choices: 'options'; answer: 'answer'; not shown: 'code'",
        "Kinds of answer: 4 number, 1 letter",
        "The first problem, as the model gets it:",
        "  | Metal?\\x1b",
        "  | A. air",
        "  | B. tin",
        "  | Reason step by step, and put your final answer in \\boxed{}.",
        "Its reference: B",
    ]
    mapping = read_run(tmp_path / "run").mapping
    assert mapping["kinds"] == {"number": 4, "letter": 1}
    assert mapping["layouts"][1]["not_shown"] == ["code"]


def test_an_extractor_decides_both_votes_and_grades(digits, tmp_path):
    def next_number(text):
        return None if text == "8" else int(text) + 1

    options = {"strategy": "vote", "samples": 8, "output": tmp_path / "run"}
    for result in digits(extractor=next_number, **options).run.results:
        for sample in result.samples:
            assert sample.answer == str(next_number(sample.text) or "")
            assert sample.correct == (sample.answer == result.expected)
            assert (sample.group is None) == (sample.text == "8")
        assert result.metadata["answer"] == result.answer
    with pytest.raises(ValueError, match="extractor"):
        digits(**options)


@pytest.mark.parametrize(("strategy", "count"), [("vote", 1), ("best-of-n", 0)])
def test_a_vote_says_that_it_ignores_a_graders_answers(digits, caplog, strategy, count):
    digits(strategy=strategy, samples=2, grader=lambda row, text: ("mine", True))
    assert caplog.text.count("--extractor") == count


@pytest.mark.parametrize(
    ("file", "content"),
    [("chat_template.jinja", "{{ messages[0].content }}"), ("generation_config.json", None)],
)
def test_an_edited_template_or_end_token_is_another_model(resume, model, file, content):
    resume(4)
    (model / file).write_text(content or json.dumps({"eos_token_id": [70]}))
    with pytest.raises(ValueError, match="whose (chat_template|end_tokens) differed"):
        resume(4)


def test_an_edited_row_is_graded_anew_or_refused(tiny_dir, tmp_path):
    def run(strategy, wanted):
        rows = [{"question": "Q", "wanted": wanted}]
        options = {"strategy": strategy, "samples": 2, "output": tmp_path / strategy}
        options |= {"sampling_params": DIGITS, "sample_store": None}
        return evaluate(rows, tiny_dir, grader=lambda row, text: text in row["wanted"], **options)

    before, after = run("vote", "5678"), run("vote", "0")
    assert (before.summary.correct, after.summary.correct, after.generated_tokens) == (1, 0, 0)
    assert read_run(tmp_path / "vote").results == after.run.results
    assert not any(sample.correct for sample in after.run.results[0].samples)
    run("early-vote", "5678")
    with pytest.raises(ValueError, match="another row 1"):
        run("early-vote", "0")


@pytest.mark.parametrize("graded_with", [None, "no math-verify"], ids=["older", "edited"])
def test_stored_samples_are_graded_by_todays_rules(tiny_dir, tmp_path, graded_with):
    rows = [{"question": "A box holds 12 eggs. How many are in 7 boxes?", "answer": 84}]
    options = {"strategy": "vote", "samples": 3, "output": tmp_path / "run"}
    evaluate(rows, tiny_dir, sampling_params=DIGITS, **options)
    header, result = map(json.loads, (tmp_path / "run").read_text().splitlines())
    texts = ["So 19 eggs are in 7 boxes.", "So 84 eggs are in 7 boxes.", "It is 84."]
    for sample, text, group in zip(result["samples"], texts, (0, 0, 1), strict=True):
        sample.update(text=text, group=group, correct=bool(group), truncated=False)
    result.update(text=texts[0], correct=False, graded_with=graded_with)
    (tmp_path / "run").write_text(f"{json.dumps(header)}\n{json.dumps(result)}\n")

    (now,) = evaluate(rows, tiny_dir, sampling_params=DIGITS, **options).run.results

    assert (now.correct, now.text) == ((True, texts[1]) if graded_with else (False, texts[0]))
    assert [(each.text, each.correct) for each in now.samples] == [(t, "84" in t) for t in texts]
