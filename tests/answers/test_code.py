"""Finding a reply's program and a question's examples, and running the one against the other."""

import pytest
from scaffold_cpu.answers import examples_in, first_failure, program_in, run_program, run_tests

QUESTION = '''from typing import List

def helper(x):
    return x

def total(xs: List[int]) -> int:
    """The sum.
    >>> total([1, 2])
    3
    """'''
WHOLE = "def total(xs):\n    return sum(xs)\n"
REPLIES = {
    "bare body": "    t = 0\n    for x in xs:\n        t += helper(x)\n    return t",
    "body without its first indent": "t = 0\n    for x in xs:\n        t += x\n    return t",
    "fenced body": "Here:\n```python\nt = sum(xs)\nreturn t\n```",
    "body, then a closing fence": "    return sum(xs)\n```\nThat is all.",
    "body with a helper": "    def f(a):\n        return sum(a)\n    return f(xs)\nprint(1 / 0)",
    "amid prose": f"Sure! It's easy:\n\n{WHOLE}\nThis function's result is the sum.",
    "windows lines": f"```python\n{WHOLE}```".replace("\n", "\r\n"),
    "in a list": "1. Write:\n   ```python\n   def total(xs):\n       return sum(xs)\n   ```",
    "wrong example": f"```python\n{WHOLE}assert total([1]) == 5\nxs = input()\ntotal(xs)\n```",
    "main guard": f"```py\nimport pdb\n{WHOLE}if __name__ == '__main__':\n    pdb.pm()\n```",
    "several fences": "```python\nimport math\n```\nThen:\n```python\ndef total(xs):\n"
    "    return int(math.fsum(xs))\n```\nOutput:\n```\n3 (the sum\n```",
    "corrected": f"```python\ndef total(xs):\n    return 0\n```\nOops:\n```python\n{WHOLE}```",
    "then cut off": f"```python\n{WHOLE}```\nOr:\n```python\ndef total(xs):\n    t = 0",
    "unclosed": f"```python\n{WHOLE}\nprint(total([1,",
    "constants": "```python\nT = {}\ndef total(xs):\n    return sum(xs) * T['k']\nT['k'] = 1\n```",
    "lambda": "```python\ntotal = lambda xs: sum(xs)\n```",
    "odd fence": f"``` python:a.py\n{WHOLE}```\nDone.\n```shell-session\n$ python a.py\n```",
    "inline": "Use `def total(xs): return sum(xs)` for it.",
    "closed on its last line": f"```python {WHOLE.rstrip()}```",
    "fence in a docstring": 'def total(xs):\n    """\n    ```\n    """\n    return sum(xs)',
    "alias": "def add(xs):\n    return sum(xs)\ntotal = add",
    "shadowed by its example": f"{WHOLE}total = total([1])",
    "set up": "L = []\ndef put():\n    L.append(1)\nput()\nput()\ntotal = lambda xs: len(L) + 7",
    "own tests": f"{WHOLE}import unittest\nfrom solution import total\n"
    "class TestIt(unittest.TestCase):\n    def test_it(self):\n        total([])",
    "unused import": f"```python\nimport heapq\n{WHOLE}```",
}


@pytest.mark.parametrize("name", REPLIES)
def test_the_program_is_found(name):
    program = program_in(REPLIES[name], QUESTION)

    assert first_failure(run_tests(program, ("assert total([4, 5]) == 9",))) is None, program


@pytest.mark.parametrize(
    "reply", ["", "I cannot.", QUESTION.partition("x\n\n")[2], "(" * 500, "\0"]
)
def test_a_reply_may_have_none(reply):
    assert program_in(reply, QUESTION) is None


@pytest.mark.parametrize(
    "reply", ["def total(xs)\n    return 9", "def total(xs):\n    return 9\n    else if xs: pass"]
)
def test_a_syntax_error_is_not_cut_away(reply):
    (outcome,) = run_tests(program_in(reply, QUESTION), ("assert total([4, 5]) == 9",))

    assert outcome.status == "failed" and "SyntaxError" in outcome.detail


@pytest.mark.parametrize(
    ("question", "tests"),
    [
        ("Write f. f(2) => 4", ["assert f(2) == 4"]),
        ("So `f(2)` should return `4`.", ["assert f(2) == 4"]),
        ("assert f(2) == 4. Make it fast.", ["assert f(2) == 4"]),
        ("assert f(1)==2 and assert f(2)==4", ["assert f(1) == 2", "assert f(2) == 4"]),
        ("x = [1]\nassert f(x) == '`'", ["x = [1]\nassert f(x) == '`'"]),
        (">>> print(f(2))\n4", ["assert str(f(2)) == str(4)"]),
        (">>> a = [1]\n>>> f(a)\n>>> a\n[]", ["a = [1]\nf(a)\nassert (a) == []"]),
        ("We assert nothing\nf(2) is not 5", []),
    ],
)
def test_examples_are_found_in_prose_and_not_invented(question, tests):
    assert list(examples_in(question).tests) == tests


@pytest.mark.parametrize(
    "example",
    [
        ">>> f([1], 'a')\n    (2, True)",
        ">>> f([1], 'a') == (2, True)",
        "assert f([1], 'a') == (2, True)",
        'f([1], "a") => (2, True)  # as is plain',
        "For example, f([1], 'a') should return (2, True).",
        "* f([1], 'a') ➞ (2, True) because it is so",
        "Input: [1], 'a'\n    Output: (2, True)",
    ],
)
def test_examples_are_read_as_people_write_them(example):
    for question in (
        f'def f(a, b):\n    """Does it.\n    {example}\n    """',
        f"def f(a, b):\n{example}",
    ):
        examples = examples_in(question)

        assert examples.tests == ("assert f([1], 'a') == (2, True)",)
        assert "f([1][1:], 'a')" in examples.calls


@pytest.mark.parametrize(
    ("program", "status"),
    [
        ("f = lambda: 2", "failed"),
        ("f = lambda: undefined", "failed"),
        ("f = lambda: [].push(1)", "failed"),
        ("raise SystemExit", "failed"),
        ("def f(): f()", "failed"),
        ("f = lambda: [0] * 10**10", "failed"),
        ("while True: print('x' * 10**5)", "failed"),
        ("def f():\n    while True: pass", "timed out"),
        ("from math import nothing", "failed"),
        ("import heapq", "unsupported"),
        ("from functools import cmp_to_key", "unsupported"),
        ("f = lambda: any([1][i] for i in range(2))", "unsupported"),
        ("import re\nf = lambda: re.sub('a', str, 'a')", "unsupported"),
        ("def f(): yield 1", "unsupported"),
        ("f = lambda: 'a'.translate({})", "unsupported"),
        ("f = lambda: next(x for x in [1])", "unsupported"),
        ("import os\nf = lambda: len(os.environ['PATH']) > 0", "unsupported"),
        (f"f = lambda: len(open({__file__!r}).read(1))", "unsupported"),
        ("import time\ntime.sleep(1000)\nf = lambda: 1", "passed"),
    ],
)
def test_what_monty_lacks_is_told_from_what_is_wrong(program, status, capfd):
    outcomes = run_program(program, ("assert f() == 1",) * 2, 0.5)

    assert [each.status for each in outcomes] == [status] * 2
    assert capfd.readouterr() == ("", "")
