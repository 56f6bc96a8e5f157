"""Split one model over MPI ranks. It needs the mpi extra.

    mpiexec -n 2 python examples/tensor_parallel.py

Plain `python` runs it on one rank.
"""

import argparse
import logging

from mpi4py import MPI
from scaffold_cpu import LLM, SamplingParams
from scaffold_cpu.scaffolding import CpuWorker, ScaffoldingLlm, Strategy, chat_prompt

PROMPTS = ["The capital of France is", "Water boils at"]
QUESTION = [{"role": "user", "content": "What is 12 + 30? End with the number."}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--max-tokens", type=int, default=32)
    args = parser.parse_args()
    # Shows where each rank runs, and with how many threads.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("scaffold_cpu").setLevel(logging.INFO)

    # Every rank runs the script as far as this line.
    with LLM(args.model, tensor_parallel_size=MPI.COMM_WORLD.size) as llm:
        # Only rank 0 gets here. The others compute inside the constructor until `llm` shuts down.
        megabytes = llm.model_info.weight_bytes / 1e6
        print(f"Ranks: {MPI.COMM_WORLD.size}. Rank 0 holds {megabytes:.0f} MB of weights.")

        params = SamplingParams(max_tokens=args.max_tokens, exclude_input_from_output=False)
        for result in llm.generate(PROMPTS, params):
            print(f"With its prompt: {result.outputs[0].text!r}")

        print("Streamed: ", end="")
        params = SamplingParams(max_tokens=args.max_tokens)
        for result in llm.chat_async(QUESTION, params, streaming=True):
            print(result.outputs[0].text_diff, end="", flush=True)

        sampling = {"max_tokens": args.max_tokens, "seed": 0}
        vote = Strategy("vote", sampling_params=sampling, samples=4)
        with ScaffoldingLlm(*vote.build(CpuWorker(llm))) as scaffolding:
            winner = scaffolding.generate(chat_prompt(llm.tokenizer, QUESTION))
        print(f"\nBy a vote of 4: {winner.outputs[0].text!r}")


if __name__ == "__main__":
    main()
