"""Run a contributed controller on `CpuWorker`, under TensorRT-LLM's own `ScaffoldingLlm`.

scaffold-cpu run --trtllm ~/TensorRT-LLM examples/contrib/run_second_opinion.py
"""

import argparse

from scaffold_cpu.scaffolding import CpuWorker
from SecondOpinion import SecondOpinionController
from tensorrt_llm.scaffolding import NativeGenerationController, ScaffoldingLlm

QUESTION = "A box holds 12 eggs. How many eggs are in 3 boxes?"


def main():
    parser = argparse.ArgumentParser(description="Sample until two answers agree.")
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("--model_dir", default="ibm-granite/granite-4.0-350m")
    args = parser.parse_args()

    sample = NativeGenerationController(sampling_params={"temperature": 0.7, "max_tokens": 256})
    with CpuWorker(args.model_dir) as worker:
        # Workers apply no chat template to a generation task.
        prompt = worker.tokenizer.apply_chat_template(
            [{"role": "user", "content": args.question}], tokenize=False, add_generation_prompt=True
        )
        workers = {NativeGenerationController.WorkerTag.GENERATION: worker}
        llm = ScaffoldingLlm(SecondOpinionController(sample), workers)
        # Not `with`, which fails on most releases of upstream's class.
        try:
            print(llm.generate(prompt).outputs[0].text)
        finally:
            llm.shutdown()


if __name__ == "__main__":
    main()
