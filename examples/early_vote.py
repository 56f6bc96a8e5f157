"""Vote, and cancel the remaining samples once they can no longer change the winner."""

import argparse

from scaffold_cpu.scaffolding import (
    CpuWorker,
    EarlyVoteController,
    NativeGenerationController,
    ScaffoldingLlm,
    chat_prompt,
)

QUESTION = "Tom has 5 boxes of 6 pencils. He gives away 8. How many pencils does he have left?"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--max-tokens", type=int, default=256)
    args = parser.parse_args()

    sampling = {"temperature": 0.7, "top_p": 0.95, "seed": 0, "max_tokens": args.max_tokens}
    with CpuWorker(args.model) as worker:
        controller = EarlyVoteController(NativeGenerationController(sampling), default_sample_num=8)
        workers = {NativeGenerationController.WorkerTag.GENERATION: worker}
        message = {"role": "user", "content": f"{args.question} Think step by step."}
        with ScaffoldingLlm(controller, workers) as llm:
            result = llm.generate(chat_prompt(worker.tokenizer, [message]))

    print(result.outputs[0].text)
    print(f"Votes of the samples that finished: {result.metadata['votes']}")
    print(f"{result.generated_tokens} tokens were generated, with those of cancelled samples.")


if __name__ == "__main__":
    main()
