"""Self-Refine (Madaan et al., 2023): answer, criticise the answer, and answer again."""

import argparse

from scaffold_cpu.scaffolding import (
    Controller,
    CpuWorker,
    GenerationTask,
    NativeGenerationController,
    ScaffoldingLlm,
    chat_prompt,
)

QUESTION = "Tom has 5 boxes of 6 pencils. He gives away 8. How many pencils does he have left?"


class SelfRefine(Controller):
    """Goes on with the conversation behind its prompt, whatever the model's template is."""

    def __init__(self, sampler, tokenizer):
        super().__init__()
        self.sampler, self.tokenizer = sampler, tokenizer

    def process(self, tasks, **kwargs):
        (task,) = tasks
        yield from self.sampler.process([task])
        critic = yield from self.ask(
            task, "Review the solution above step by step, and name any mistake."
        )
        final = yield from self.ask(critic, f"Now answer again: {task.conversation.question}")
        task.output_str, task.output_tokens = final.output_str, final.output_tokens
        task.finish_reason = final.finish_reason
        task.customized_result_fields["feedback"] = critic.output_str

    def ask(self, last, request):
        """One more turn. All that came before it is in the cache."""
        conversation = last.conversation
        messages = conversation.followed_by(last.create_scaffolding_output().reply, request)
        prompt = chat_prompt(self.tokenizer, messages, **conversation.template_options)
        turn = GenerationTask.create_from_prompt(prompt)
        yield from self.sampler.process([turn])
        return turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--max-tokens", type=int, default=256)
    args = parser.parse_args()

    sampling = {"temperature": 0.7, "top_p": 0.95, "seed": 0, "max_tokens": args.max_tokens}
    with CpuWorker(args.model) as worker:
        controller = SelfRefine(NativeGenerationController(sampling), worker.tokenizer)
        workers = {NativeGenerationController.WorkerTag.GENERATION: worker}
        message = {"role": "user", "content": f"{args.question} Think step by step."}
        with ScaffoldingLlm(controller, workers) as llm:
            result = llm.generate(chat_prompt(worker.tokenizer, [message]))

    print(result.outputs[0].text)
    print(f"\nAfter this feedback on its first answer:\n{result.metadata['feedback']}")


if __name__ == "__main__":
    main()
