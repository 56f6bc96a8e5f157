"""Fit a probe to a vote's samples on some problems, and weigh a vote with it on the others."""

import argparse
import random
import tempfile
from pathlib import Path

from scaffold_cpu.evaluation import evaluate, fit


def problem(rng: random.Random) -> dict[str, object]:
    boxes, each, given = rng.randint(12, 49), rng.randint(12, 49), rng.randint(20, 99)
    question = (
        f"Tom has {boxes} boxes of {each} pens. He gives {given} pens away. How many are left?"
    )
    return {"question": question, "answer": boxes * each - given}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--problems", type=int, default=40, help="real use needs some hundreds")
    args = parser.parse_args()

    rng = random.Random(0)
    seen, unseen = ([problem(rng) for _ in range(n)] for n in (args.problems, args.problems // 4))
    fitted = fit(evaluate(seen, args.model, strategy="vote", progress=True).run, progress=True)
    print(f"AUC {fitted.auc:.2f}, gain {fitted.gain:+.1%}: {fitted.verdict}")
    with tempfile.TemporaryDirectory() as folder:
        fitted.probe.save(probe := Path(folder, "probe.safetensors"))
        report = evaluate(unseen, args.model, strategy="weighted-vote", reward_model=probe)
    print(f"{report.summary.correct} of {len(unseen)} new problems are right.")


if __name__ == "__main__":
    main()
