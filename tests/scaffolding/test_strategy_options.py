"""`--option` and `--reward-model`, in `Strategy` and in the commands."""

import json
import shutil
from pathlib import Path

import pytest
from scaffold_cpu import EngineError, ModelLoadError
from scaffold_cpu.cli import main
from scaffold_cpu.evaluation import evaluate
from scaffold_cpu.scaffolding import (
    ConfidenceController,
    CpuWorker,
    JudgeController,
    PRMController,
    RewardTask,
    Strategy,
)
from scaffolding.scripted import run

FAMILIES = Path(__file__).parents[1] / "goldens" / "families"
PRM = FAMILIES / "qwen2_prm"
REWARD = PRMController.WorkerTag.REWARD
ROWS = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(2)]
FACTORY = """
from scaffold_cpu.scaffolding import BestOfNController, NativeGenerationController

def make(worker, *, scorer, width=2):
    return BestOfNController(NativeGenerationController(), scorer, width)
"""


@pytest.mark.parametrize(
    ("name", "keywords", "complaint"),
    [
        ("adaptive-vote", {"options": {"conf": 1}}, "no option 'conf'.*are confidence, min_wave$"),
        ("beam", {"options": {"samples_per_step": 2}}, "are scorer, beam_width, step_separator"),
        ("vote", {"options": {"scorer": "judge"}}, "no option 'scorer': use --strategy best"),
        ("adaptive-vote", {"options": {"confidence": "high"}}, "confidence must be above 0"),
        ("deepconf", {"options": {"keep": None}}, "keep must be above 0"),
        ("dynasor", {"options": {"chunk_size": 0}}, "chunk_size must be"),
        ("particles", {"options": {"score_temperature": 0}}, "score_temperature must be"),
        ("mcts", {"options": {"exploration": float("nan")}}, "exploration must be"),
        ("beam", {"options": {"beam_width": 9}}, "beam_width is 9, but a step has only 8"),
        ("best-of-n", {"options": {"scorer": "me"}}, "scorer 'me': use confidence, judge, tests"),
        ("vote", {"reward_model": "a/b"}, "vote has no scorer"),
        ("beam", {"reward_model": "a/b", "options": {"scorer": "judge"}}, "cannot apply"),
    ],
)
def test_a_mistake_is_named_before_any_model_is_loaded(name, keywords, complaint):
    with pytest.raises(ValueError, match=complaint):
        Strategy(name, **keywords)


def test_a_reward_model_that_is_not_there_is_named_before_the_generator_loads(tmp_path):
    with pytest.raises(ModelLoadError, match="nothing"):
        Strategy("beam", reward_model=tmp_path / "nothing")


def test_options_reach_the_controller_and_only_changed_ones_are_settings(tiny_llm):
    options = {"beam_width": 3, "max_step_tokens": 64, "scorer": "judge"}
    strategy, worker = Strategy("beam", options=options), CpuWorker(tiny_llm)

    controller, workers = strategy.build(worker)

    assert (controller.beam_width, controller.samples_per_step) == (3, 8)
    assert isinstance(controller.scorer, JudgeController)
    assert workers[REWARD] is worker
    assert strategy.settings()["options"] == {"beam_width": 3, "scorer": "judge"}
    assert (
        Strategy("beam", options={"max_step_tokens": 64}).settings() == Strategy("beam").settings()
    )


def test_a_factory_gets_options_and_a_scorer(tiny_llm, tmp_path):
    (tmp_path / "mine.py").write_text(FACTORY)
    name, worker = f"{tmp_path}/mine.py:make", CpuWorker(tiny_llm)

    with Strategy(name, options={"width": 5}, reward_model=PRM) as strategy:
        controller, workers = strategy.build(worker)
        assert workers[REWARD].llm.model_info.num_labels == 2

    assert controller.default_sample_num == 5
    assert isinstance(controller.reward_controller, PRMController)
    assert isinstance(Strategy(name).build(worker)[0].reward_controller, ConfidenceController)
    with pytest.raises(ValueError, match="no option 'wide': its options are scorer, width$"):
        Strategy(name, options={"wide": 5})


def test_varied_strategies_share_one_reward_model_until_it_is_shut_down(tiny_llm):
    worker, options = CpuWorker(tiny_llm), {"step_separator": "\n"}
    keywords = {"samples": 4, "sampling_params": {"top_p": 0.5}, "options": options}
    with Strategy("particles", reward_model=PRM, **keywords) as strategy:
        controller, workers = strategy.build(worker)
        wider, other, greedy = map(strategy.varied, (None, "best-of-n", "greedy"), (6, None, None))

        assert controller.scorer.step_token == "\n"
        assert (wider.samples, wider.settings()["options"]) == (6, options)
        assert (other.samples, other.settings()["top_p"]) == (8, 0.5)
        assert other.build(worker)[1][REWARD] is workers[REWARD]
        assert greedy.settings() == Strategy("greedy").settings()
        assert strategy.varied("vote", same_answer=max).build(worker)[0].same_answer is max
        with pytest.raises(ValueError, match="unknown strategy"):
            strategy.varied("json:loads")

    with pytest.raises(EngineError):
        run(workers[REWARD], RewardTask(input_str="a"))


def test_ask_takes_both_and_counts_the_scorers_tokens(tiny_dir, capsys):
    def ask(*more):
        command = ["ask", "Why?", "--model", str(tiny_dir), "--strategy", "beam", "--json"]
        assert main([*command, "--max-tokens", "4", "--seed", "0", *more]) == 0
        return json.loads(capsys.readouterr().out)

    options = ["--option", "beam-width=3", "--option", r"step_separator=\n"]
    plain, scored = ask(*options), ask(*options, "--reward-model", str(PRM))

    assert len(plain["metadata"]["scores"]) == len(scored["metadata"]["scores"]) == 3
    assert plain["metadata"]["scores"] != scored["metadata"]["scores"]
    assert scored["prefill_tokens"] > plain["prefill_tokens"] + 50
    with pytest.raises(SystemExit):
        ask("--option", "beam_width")
    assert "KEY=VALUE" in capsys.readouterr().err


def test_a_run_resumes_only_with_the_same_options_and_reward_model(tiny_dir, tmp_path):
    scorer = shutil.copytree(FAMILIES / "llama_classifier", tmp_path / "scorer")

    def resume(limit, **changes):
        keywords = {"reward_model": scorer, "options": {"score_temperature": 2}} | changes
        keywords |= {"strategy": "weighted-vote", "samples": [2, 3], "output": tmp_path / "out"}
        keywords |= {"grader": "word"}
        return evaluate(ROWS, tiny_dir, limit=limit, sampling_params={"max_tokens": 4}, **keywords)

    resume(1)
    with pytest.raises(ValueError, match="options was"):
        resume(2, options={})
    with pytest.raises(ValueError, match="reward_model was"):
        resume(2, reward_model=None)
    results = resume(2, enable_speculation=False).run.results
    assert [sample.score for sample in results[1].samples] == results[1].metadata["scores"]

    shutil.copytree(FAMILIES / "qwen3_classifier", scorer, dirs_exist_ok=True)
    with pytest.raises(ValueError, match="reward model of this name"):
        resume(2)
