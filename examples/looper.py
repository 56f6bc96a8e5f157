"""Drive the engine by hand: submit token ids, then pull steps until every request has ended."""

import argparse

from scaffold_cpu import Looper, SamplingParams

PROMPTS = ["The capital of France is", "Water boils at", "def fibonacci(n):"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--max-tokens", type=int, default=32)
    args = parser.parse_args()

    with Looper(args.model) as looper:
        params = SamplingParams(max_tokens=args.max_tokens)
        # `submit` returns at once, and the looper runs whatever it holds as one batch.
        texts = {
            looper.submit(looper.tokenizer.encode(prompt), params): prompt for prompt in PROMPTS
        }
        while texts:
            for step in looper.pull_tokens():
                if step.error is not None:
                    raise SystemExit(f"request {step.request_id} failed: {step.error}")
                texts[step.request_id] += step.text
                if step.is_final:
                    print(f"[{step.finish_reason}] {texts.pop(step.request_id)!r}")
        print(looper.stats())


if __name__ == "__main__":
    main()
