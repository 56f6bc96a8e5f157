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
        ("import heapq", "unsupported"),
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
