"""Grow several answers a line at a time, and redraw them by a judge's opinion of each."""

import argparse

from scaffold_cpu.scaffolding import (
    CpuWorker,
    JudgeController,
    NativeGenerationController,
    ParticleFilterController,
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
        controller = ParticleFilterController(
            JudgeController(worker.tokenizer),
            worker.tokenizer,
            sampling_params=sampling,
            particles=4,
            step_separator="\n",
        )
        # The generator is its own judge, so one worker has both tags.
        tags = NativeGenerationController.WorkerTag.GENERATION, JudgeController.WorkerTag.REWARD
        workers = dict.fromkeys(tags, worker)
        message = {"role": "user", "content": f"{args.question} Think step by step."}
        with ScaffoldingLlm(controller, workers) as llm:
            result = llm.generate(chat_prompt(worker.tokenizer, [message]))

    print(result.outputs[0].text)
    print(f"{result.metadata['steps']} steps. Its score: {result.metadata['scores'][0]:.3f}")


if __name__ == "__main__":
    main()
