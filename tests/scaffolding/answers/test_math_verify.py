import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from scaffold_cpu.answers import math_verify_client
from scaffold_cpu.answers.compare import equal
from scaffold_cpu.answers.math_verify_client import MathVerify
from support.waiting import HANG_SECONDS

ENDLESS = "9^{9^{9^{9}}}"


@pytest.fixture(scope="module")
def latex():
    with closing(MathVerify()) as latex:
        yield latex


def test_threads_get_their_own_verdicts(latex):
    with ThreadPoolExecutor(4) as pool:
        verdicts = pool.map(lambda n: latex.equivalent(rf"\sqrt{{{n * n}}}", "3"), range(8))
    assert list(verdicts) == [n == 3 for n in range(8)]


def test_a_process_that_died_while_idle_is_started_again(latex):
    assert latex.equivalent("2x", "x+x")
    psutil.Process(latex._child._process.pid).kill()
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
    asked, exchange = threading.Event(), latex._child.exchange
    monkeypatch.setattr(latex._child, "exchange", lambda *args: asked.set() or exchange(*args))
    with ThreadPoolExecutor(1) as pool:
        verdict = pool.submit(latex.equivalent, "1", "8" + ENDLESS)
        assert asked.wait(HANG_SECONDS)
        latex.close()
        with pytest.raises(RuntimeError, match="closed"):
            verdict.result(HANG_SECONDS)


def test_without_it_numbers_and_lists_still_compare_and_formulas_get_one_warning(
    monkeypatch, caplog
):
    monkeypatch.setattr(math_verify_client, "_installed", lambda: False)
    same_latex = MathVerify(warn_if_missing=True).equivalent

    assert equal("0.25", r"\frac14", same_latex)
    assert equal("-3, 0.5", "1/2 and -3", same_latex)
    assert equal("x^2 + 1", "x^{2}+1", same_latex)
    assert not caplog.text
    assert not equal("2x", "x+x", same_latex)
    assert not equal("3x", "x+2x", same_latex)
    assert caplog.text.count("without math-verify") == 1
