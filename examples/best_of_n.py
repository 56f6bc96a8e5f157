"""Sample several answers and keep the best, by the generator's confidence or a reward model."""

import argparse
from contextlib import ExitStack

from scaffold_cpu.scaffolding import (
    BestOfNController,
    ConfidenceController,
    CpuWorker,
    NativeGenerationController,
    ScaffoldingLlm,
    chat_prompt,
    scorer_for,
)

QUESTION = "Tom has 5 boxes of 6 pencils. He gives away 8. How many pencils does he have left?"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--reward-model", help="a reward model, or a chat model to ask")
    args = parser.parse_args()

    sampling = {"temperature": 0.7, "top_p": 0.95, "seed": 0, "max_tokens": args.max_tokens}
    with CpuWorker(args.model) as worker, ExitStack() as stack:
        workers = {NativeGenerationController.WorkerTag.GENERATION: worker}
        scorer = ConfidenceController()
        if args.reward_model:
            judge = stack.enter_context(CpuWorker(args.reward_model))
            scorer = scorer_for(judge)
            workers[scorer.WorkerTag.REWARD] = judge
        controller = BestOfNController(
            NativeGenerationController(sampling), scorer, default_sample_num=8
        )

        message = {"role": "user", "content": f"{args.question} Think step by step."}
        with ScaffoldingLlm(controller, workers) as llm:
            result = llm.generate(chat_prompt(worker.tokenizer, [message]))

    print(result.outputs[0].text)
    print("Scores:", ", ".join(f"{score:.3f}" for score in result.metadata["scores"]))


if __name__ == "__main__":
    main()
