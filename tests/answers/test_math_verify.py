import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from scaffold_cpu.answers import math_verify_client, tally
from scaffold_cpu.answers.compare import Comparer
from scaffold_cpu.answers.math_verify_client import MathVerify
from scaffold_cpu.scaffolding import (
    GenerationTask,
    MajorityVoteController,
    NativeGenerationController,
    ScaffoldingLlm,
    Worker,
)
from support.waiting import HANG_SECONDS

ENDLESS = "9^{9^{9^{9}}}"


@pytest.fixture(scope="module")
def latex():
    with closing(MathVerify()) as latex:
        yield latex


def when_asked(monkeypatch):
    """An event that is set once an endless formula is on its way to a process."""
    asked, exchange = threading.Event(), math_verify_client._Child.exchange

    def noting(child, request, *rest):
        if ENDLESS in (request or ""):
            asked.set()
        return exchange(child, request, *rest)

    monkeypatch.setattr(math_verify_client._Child, "exchange", noting)
    return asked


def test_a_slow_comparison_holds_up_no_other_request(monkeypatch):
    monkeypatch.setattr(math_verify_client, "_DEADLINE_SECONDS", 10 * HANG_SECONDS)
    asked = when_asked(monkeypatch)
    replies = {"slow": iter(["1", ENDLESS]), "quick": iter([r"\sqrt{4}", "2"])}

    async def generate(_, task):
        task.output_str = rf"\boxed{{{next(replies[task.input_str])}}}"

    class Scripted(Worker):
        task_handlers = {GenerationTask: generate}

    same = Comparer(MathVerify())
    vote = MajorityVoteController(NativeGenerationController({"top_k": 2}), 2, same_answer=same)
    workers = {NativeGenerationController.WorkerTag.GENERATION: Scripted()}
    with ScaffoldingLlm(vote, workers) as llm, closing(same.math_verify):
        slow = llm.generate_async("slow")
        assert asked.wait(HANG_SECONDS)
        quick = llm.generate_async("quick").result(HANG_SECONDS)
        assert (quick.metadata["votes"], slow.finished) == ([(r"\sqrt{4}", 2)], False)


@pytest.mark.parametrize(
    ("form", "twin"),
    [
        ("{}.5", "401/2"),
        ("town {}", "Town 200"),
        (r"\sqrt{{{}}}", r"10\sqrt{2}"),
        ("x + y = {}", "2y + 2x = 400"),
        ("(1, {}]", r"(1, 2 \cdot 100]"),
        ("7, {}", "7 and 200.0"),
    ],
)
def test_a_large_tally_compares_few_pairs_and_still_finds_equal_answers(latex, form, twin):
    compared = []

    class Counting(Comparer):
        def __call__(self, *pair):
            compared.append(pair)
            return super().__call__(*pair)

    answers = [*(form.format(n) for n in range(101, 201)), twin]
    groups = tally(answers, Counting(latex))
    assert (len(groups), groups[0].samples) == (100, [99, 100])
    assert len(compared) < 5 * len(answers)


def test_threads_get_their_own_verdicts(latex):
    with ThreadPoolExecutor(4) as pool:
        verdicts = pool.map(lambda n: latex.equivalent(rf"\sqrt{{{n * n}}}", "3"), range(8))
    assert list(verdicts) == [n == 3 for n in range(8)]


def test_a_process_that_died_while_idle_is_started_again(latex):
    assert latex.equivalent("2x", "x+x")
    for child in latex._children:
        psutil.Process(child._process.pid).kill()
    assert latex.equivalent("3x", "x+2x")


def test_an_endless_answer_costs_one_wait_and_comparing_goes_on(latex, monkeypatch, caplog):
    assert latex.equivalent("1", "2^0")
    with monkeypatch.context() as patch:
        patch.setattr(math_verify_client, "_DEADLINE_SECONDS", 0.5)
        assert not latex.equivalent("1", ENDLESS)
    assert not latex.equivalent("2", ENDLESS)
    assert caplog.text.count("gave no verdict") == 1
    assert latex.equivalent("1", "3^0")


def test_closing_ends_a_comparison_with_no_verdict(latex, monkeypatch):
    assert latex.equivalent("1", "4^0")
    asked = when_asked(monkeypatch)
    with ThreadPoolExecutor(1) as pool:
        verdict = pool.submit(latex.equivalent, "1", "8" + ENDLESS)
        assert asked.wait(HANG_SECONDS)
        latex.close()
        with pytest.raises(RuntimeError, match="closed"):
            verdict.result(HANG_SECONDS)


def test_without_it_numbers_and_lists_still_compare_and_formulas_get_one_warning(
    monkeypatch, caplog
):
    monkeypatch.setattr(math_verify_client, "has_math_verify", lambda: False)
    equal = Comparer(MathVerify(warn_if_missing=True))

    assert equal("0.25", r"\frac14")
    assert equal("-3, 0.5", "-3 and 1/2")
    assert equal("x^2 + 1", "x^{2}+1")
    assert not caplog.text
    assert not equal("2x", "x+x")
    assert not equal("3x", "x+2x")
    assert caplog.text.count("without math-verify") == 1
