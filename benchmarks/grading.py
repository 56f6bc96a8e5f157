"""Grade each reference of some problem files against itself, and against spoiled copies.

    python -m benchmarks.grading "MATH-500=test.jsonl" "BBH=bbh/*.json" [--show]

No model runs. A reference is given in a box, in a sentence, and as its option's text. The spoiled
copies are reversed, in another unit, and another row's. Each counts only if it really differs.
"""

import argparse
import glob
import logging
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing

from scaffold_cpu.answers import final_reference, lettered_options
from scaffold_cpu.answers.questions import allows_any_order
from scaffold_cpu.answers.spelling import items_of, read
from scaffold_cpu.evaluation.grader import Grader
from scaffold_cpu.evaluation.problems import Problem, read_problems
from scaffold_cpu.text import Split

RIGHT = ("Boxed", "Stated", "Option's text")
SPOILED = ("Reversed", "Another unit", "Another row's")


def copies(problem: Problem, other: Problem) -> Iterator[tuple[str, str]]:
    """(column, reply) pairs."""
    accepted = [final_reference(each) for each in problem.references]
    options = lettered_options(problem.asked)
    answer, unit = accepted[0], read(accepted[0]).unit
    yield "Boxed", boxed(answer)
    yield "Stated", f"The answer is {answer}."
    if text := options.get(answer.strip("()")):
        yield "Option's text", boxed(text)

    spoiled = {"Another row's": final_reference(other.references[0])}
    items = items_of(read(answer).named)
    if len(items) > 1 and read(answer).sort != "date" and not allows_any_order(problem.asked):
        spoiled["Reversed"] = ", ".join(reversed(items))
    elif len(items) == 1 and read(answer).sort == "word" or re.fullmatch(r"[\])>} ]+", answer):
        spoiled["Reversed"] = " ".join(reversed(answer.split()))
    if unit and read(answer).values:
        spoiled["Another unit"] = (
            rf"{read(answer).text} \text{{ {'kg' if 'hour' in unit else 'hours'}}}"
        )
    for column, copy in spoiled.items():
        if bare(copy) not in map(bare, accepted):
            yield column, boxed(copy)


def boxed(answer: str) -> str:
    return rf"So it is \boxed{{{answer}}}."


def bare(answer: str) -> str:
    """Without what cannot matter. It is kept apart from the rules that are being measured."""
    return re.sub(r"[\s$,.]|^the ", "", answer.casefold()).removeprefix("(").removesuffix(")")


def measure(paths: Sequence[str], show: bool) -> dict[str, list[bool]]:
    verdicts = defaultdict(list)
    for path in paths:
        problems = read_problems(path)
        others = random.Random(0).sample(problems, len(problems))
        with closing(Grader(problems)) as grader:
            for problem, other in zip(problems, others, strict=True):
                for column, reply in copies(problem, other):
                    correct = grader.grade(problem, Split(reply, 0, False)).correct
                    verdicts[column].append(correct)
                    if show and correct != (column in RIGHT):
                        print(f"{path}: {column}: {reply!r:.150} for {problem.references!r:.100}")
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sets", metavar="NAME=FILES", nargs="+", help="FILES may be a pattern")
    parser.add_argument("--show", action="store_true", help="print each verdict that is wrong")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Accepted | " + " | ".join(RIGHT + SPOILED) + " |\n|---" + "|--:" * 6 + "|")
    for each in args.sets:
        name, _, pattern = each.rpartition("=")
        if not (paths := sorted(glob.glob(pattern))):
            parser.error(f"no file matches {pattern}")
        verdicts = measure(paths, args.show)
        cells = [f"{sum(v):,} of {len(v):,}" if (v := verdicts[c]) else "" for c in RIGHT + SPOILED]
        print(f"| {name or pattern} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
