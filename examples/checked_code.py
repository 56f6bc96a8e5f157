"""Write a function eight times, and keep one that passes the examples in its docstring."""

import argparse

from scaffold_cpu.scaffolding import CpuWorker, ScaffoldingLlm, Strategy, chat_prompt

QUESTION = '''Complete this function.

def initials(name: str) -> str:
    """The first letter of each word, in upper case.
    >>> initials("ada king lovelace")
    'AKL'
    >>> initials("")
    ''
    """
'''


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--max-tokens", type=int, default=256)
    args = parser.parse_args()

    sampling = {"seed": 0, "max_tokens": args.max_tokens}
    strategy = Strategy("best-of-n", sampling_params=sampling, options={"scorer": "tests"})
    with CpuWorker(args.model) as worker, ScaffoldingLlm(*strategy.build(worker)) as llm:
        message = {"role": "user", "content": args.question}
        result = llm.generate(chat_prompt(worker.tokenizer, [message]))

    print(result.outputs[0].text)
    passed = sum(score > 1 for score in result.metadata["scores"])
    print(f"{passed} of 8 samples pass.")


if __name__ == "__main__":
    main()
