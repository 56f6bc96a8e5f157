"""Beam search over steps of reasoning, with a scorer of one's own."""

import argparse
import re

from scaffold_cpu.scaffolding import (
    BeamSearchController,
    ConfidenceController,
    CpuWorker,
    NativeGenerationController,
    ScaffoldingLlm,
    chat_prompt,
)

QUESTION = "Tom has 5 boxes of 6 pencils. He gives away 8. How many pencils does he have left?"

SUM = re.compile(r"(\d+(?: [-+] \d+)+) = (\d+)")


class CheckedSums(ConfidenceController):
    """The generator's confidence, less a point for each sum that is wrong.

    A scorer is any controller that leaves `scores`. `PRMController` would fit here too.
    """

    def process(self, tasks, **kwargs):
        yield from super().process(tasks, **kwargs)
        for index, task in enumerate(tasks):
            for terms, total in SUM.findall(task.output_str):
                value = sum(map(int, re.findall(r"-?\d+", terms.replace("- ", "-"))))
                self.scores[index] -= value != int(total)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--max-tokens", type=int, default=256)
    args = parser.parse_args()

    sampling = {"temperature": 0.7, "top_p": 0.95, "seed": 0, "max_tokens": args.max_tokens}
    with CpuWorker(args.model) as worker:
        controller = BeamSearchController(
            CheckedSums(),
            worker.tokenizer,
            sampling_params=sampling,
            beam_width=2,
            samples_per_step=6,
        )
        workers = {NativeGenerationController.WorkerTag.GENERATION: worker}
        message = {"role": "user", "content": f"{args.question} Think step by step."}
        with ScaffoldingLlm(controller, workers) as llm:
            result = llm.generate(chat_prompt(worker.tokenizer, [message]))
        stats = worker.llm.stats()

    print(result.outputs[0].text)
    print(f"{result.metadata['steps']} steps, {result.generated_tokens} tokens generated.")
    print(f"{stats.prefill_tokens} prompt tokens were computed, and {stats.cached_tokens} reused.")


if __name__ == "__main__":
    main()
