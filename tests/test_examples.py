"""Every example runs as a script, and prints what it is there to show."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
# A few tokens of the smallest model solve nothing, so these check each method's own report.
SOME_TOKENS = 8


@pytest.fixture
def run(monkeypatch, capsys):
    """Run an example in this process, which saves starting an interpreter."""

    def run(name, *arguments):
        path = str(EXAMPLES / f"{name}.py")
        monkeypatch.setattr(sys, "argv", [path, *map(str, arguments)])
        runpy.run_path(path, run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def run_small(run, model_id):
    return lambda name, tokens=SOME_TOKENS: run(name, "--model", model_id, "--max-tokens", tokens)


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern, text, re.MULTILINE)]


def votes(text):
    """The counts of a printed list of (answer, count)."""
    return numbers(r"['\"], (\d+)\)", text)


def test_every_example_has_a_test():
    tests = [name for name in globals() if name.startswith("test_")]
    names = [path.stem for path in EXAMPLES.glob("*.py")]

    assert [name for name in names if not any(t.startswith(f"test_{name}_") for t in tests)] == []


def test_majority_vote_counts_eight_samples_that_share_their_prompt(run_small):
    printed = run_small("majority_vote")

    tally = numbers(r"^(\d+) x ", printed)
    assert sum(tally) == 8 and tally == sorted(tally, reverse=True)
    [computed], [reused] = numbers(r"(\d+) prompt", printed), numbers(r"(\d+) reused", printed)
    assert reused > 4 * computed


def test_early_vote_stays_within_a_full_vote(run_small):
    printed = run_small("early_vote")

    [tokens] = numbers(r"^(\d+) tokens were generated", printed)
    assert 5 <= sum(votes(printed)) <= 8
    assert 5 * SOME_TOKENS <= tokens <= 8 * SOME_TOKENS


def test_adaptive_vote_says_how_many_samples_it_drew(run_small):
    printed = run_small("adaptive_vote")

    [counted] = numbers(r"^Votes after (\d+) of 16 samples", printed)
    assert 4 <= counted == sum(votes(printed)) <= 16


def test_weighted_vote_lists_the_heaviest_answer_first(run_small):
    weights = numbers(r"^ *(\d+\.\d+) for ", run_small("weighted_vote"))

    assert weights[0] > 0 and weights == sorted(weights, reverse=True)


def test_deepconf_weighs_its_answers_and_counts_its_tokens(run_small):
    printed = run_small("deepconf")

    weights = numbers(r"^weight (\d+\.\d) for ", printed)
    assert weights[0] > 0 and weights == sorted(weights, reverse=True)
    [tokens] = numbers(r"^(\d+) tokens were generated", printed)
    assert 4 * SOME_TOKENS <= tokens <= 8 * SOME_TOKENS


def test_best_of_n_scores_eight_samples(run_small):
    scores = numbers(r"-?\d\.\d{3}", run_small("best_of_n").rpartition("Scores:")[2])

    # A confidence is a probability, less 1 for a sample that was cut off.
    assert len(scores) == 8 and all(-1 < score < 0 for score in scores)


def test_checked_code_finds_no_function_in_a_few_tokens(run_small):
    assert run_small("checked_code").endswith("0 of 8 samples pass.\n")


def test_hidden_states_put_like_sentences_closer(run_small):
    same, alike, unlike = numbers(r"^(\d\.\d+) ", run_small("hidden_states"))

    assert same == 1 and same > alike > unlike


def test_dynasor_probes_its_chain(run_small):
    printed = run_small("dynasor", tokens=32)

    assert re.search(r"\nThe probes said \[.+\]\.\nRan to the end\.\n$", printed)


def test_beam_search_expands_six_candidates_from_the_cache(run_small):
    printed = run_small("beam_search")

    assert f"\n1 steps, {6 * SOME_TOKENS} tokens generated.\n" in printed
    [computed], [reused] = numbers(r"(\d+) prompt", printed), numbers(r"(\d+) reused", printed)
    assert reused > 3 * computed


def test_particles_ends_with_the_judges_probability(run_small):
    [score] = numbers(r"^\d+ steps\. Its score: (\S+)$", run_small("particles"))

    assert 0 < score < 1


def test_mcts_makes_six_rollouts(run_small):
    [tokens] = numbers(r"^The best of 6 rollouts, in (\d+) tokens\.$", run_small("mcts"))

    assert SOME_TOKENS < tokens <= 6 * SOME_TOKENS


def test_custom_controller_votes_on_boxed_answers(run_small):
    printed = run_small("custom_controller")

    assert re.search(r"\n\nThe final answer is \\boxed{.+}\nVotes: ", printed, re.DOTALL)
    assert sum(votes(printed)) == 4


def test_self_refine_shows_its_second_answer_and_the_feedback(run_small):
    answer, feedback = run_small("self_refine").split("After this feedback on its first answer:")

    assert answer.strip() and feedback.strip() and answer.strip() != feedback.strip()


def test_looper_continues_each_prompt(run_small):
    *texts, stats = run_small("looper").splitlines()

    assert len(texts) == 3 and all(re.match(r"\[(length|stop)\] ", text) for text in texts)
    assert any("The capital of France is Paris" in text for text in texts)
    assert "running=0" in stats


def test_streaming_prints_the_reply_and_its_length(run_small):
    reply, end = run_small("streaming").rstrip().rsplit("\n", 1)

    assert reply.strip() and end == f"[{SOME_TOKENS} tokens, finish reason: length]"


def test_structured_output_keeps_each_format(run_small):
    choice, date, review = map(str.strip, run_small("structured_output", 64).splitlines()[1::2])

    assert choice in ("positive", "negative")
    assert re.fullmatch(r"\d{4}-\d\d-\d\d", date)
    assert list(json.loads(review)) == ["restaurant", "stars"]


def test_agent_says_when_its_reply_is_cut_off(run_small):
    assert run_small("agent").endswith("\n[cut off: raise --max-tokens]\n")


def test_tensor_parallel_runs_on_one_rank_without_a_launcher(model_id):
    # Importing MPI changes a process for good.
    command = [sys.executable, EXAMPLES / "tensor_parallel.py", "--model", model_id]
    process = subprocess.run([*command, "--max-tokens", "8"], capture_output=True, text=True)

    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith("Ranks: 1.")
    assert "With its prompt: 'The capital of France is Paris" in process.stdout
    assert re.search(r"\nStreamed: .+\nBy a vote of 4: '.+'\n$", process.stdout, re.DOTALL)


@pytest.mark.heavy
def test_the_agent_makes_both_calls_once_and_answers(run):
    first, second, *answer = run("agent").splitlines()

    assert first.startswith("get_order(") and "KX-7731" in first
    assert second.startswith("track_parcel(") and "Rotterdam" in second
    assert "Rotterdam" in " ".join(answer) and "track_parcel" not in " ".join(answer)


@pytest.mark.heavy
def test_the_vote_solves_its_problem_on_the_default_model(run):
    assert re.search(r"^\d x (.+)", run("majority_vote"), re.MULTILINE)[1] == "22"


@pytest.mark.heavy
def test_checked_code_passes_on_the_default_model(run):
    assert numbers(r"^(\d) of 8 samples pass", run("checked_code"))[0] > 0


@pytest.mark.heavy
def test_probe_is_fitted_and_used(run):
    printed = run("probe", "--problems", 12)

    assert re.fullmatch(r"AUC .*: too few problems\n\d of 3 new problems are right.\n", printed)
