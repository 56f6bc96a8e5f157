"""The other end of `Grader`: a verdict for each line of input. It ends when its parent does."""

import json
import logging
import sys

from math_verify import parse, verify  # type: ignore[import-untyped]


def _equivalent(answer: str, expected: str) -> bool:
    # In a box, the whole text is read as one expression.
    gold, target = (parse(f"\\boxed{{{text}}}") for text in (expected, answer))
    return bool(verify(gold, target))


if __name__ == "__main__":
    logging.disable()
    print("ready", flush=True)
    for line in sys.stdin:
        print(_equivalent(*json.loads(line)), flush=True)
