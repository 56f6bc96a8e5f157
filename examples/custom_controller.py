"""A controller of one's own: draft a solution, then make the model box its answer.

It also runs as `scaffold-cpu ask QUESTION --strategy examples/custom_controller.py:factory`.
"""

import argparse

from scaffold_cpu.scaffolding import (
    Controller,
    CpuWorker,
    GenerationTask,
    MajorityVoteController,
    NativeGenerationController,
    ScaffoldingLlm,
    chat_prompt,
)

QUESTION = "Tom has 5 boxes of 6 pencils. He gives away 8. How many pencils does he have left?"

CUE = "\n\nThe final answer is \\boxed{"


class DraftThenAnswer(Controller):
    """Lets the model reason freely, then starts its last sentence for it."""

    def __init__(self, drafter):
        super().__init__()
        self.drafter = drafter

    def process(self, tasks, **kwargs):
        # Delegate to another controller...
        yield from self.drafter.process(tasks)

        # ...or yield tasks. They run together, and the draft comes out of the KV cache.
        endings = [
            GenerationTask(
                worker_tag=task.worker_tag,
                input_str=task.input_str + task.output_str + CUE,
                max_tokens=12,
                stop="}",
            )
            for task in tasks
        ]
        yield endings

        # Whatever is left on the tasks is the answer.
        for task, ending in zip(tasks, endings, strict=True):
            task.output_str += CUE + ending.output_str + "}"


def factory(worker, *, sampling_params, samples=4):
    """Controllers nest: this is a vote over the one above."""
    drafter = NativeGenerationController({"temperature": 0.7, **sampling_params})
    return MajorityVoteController(DraftThenAnswer(drafter), samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--max-tokens", type=int, default=256)
    args = parser.parse_args()

    sampling = {"temperature": 0.7, "top_p": 0.95, "seed": 0, "max_tokens": args.max_tokens}
    with CpuWorker(args.model) as worker:
        controller = factory(worker, sampling_params=sampling)
        workers = {NativeGenerationController.WorkerTag.GENERATION: worker}
        message = {"role": "user", "content": f"{args.question} Think step by step."}
        with ScaffoldingLlm(controller, workers) as llm:
            result = llm.generate(chat_prompt(worker.tokenizer, [message]))

    print(result.outputs[0].text)
    print(f"Votes: {result.metadata['votes']}")


if __name__ == "__main__":
    main()
