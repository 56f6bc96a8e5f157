"""Compare sentences by their hidden states, and read those of a reply as it is written."""

import argparse

import numpy as np
from scaffold_cpu import LLM, SamplingParams

SENTENCES = [
    "The cat sleeps on the sofa.",
    "A kitten naps on the couch.",
    "Taxes are due in April.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--max-tokens", type=int, default=16)
    args = parser.parse_args()

    with LLM(args.model) as llm:
        middle = llm.model_info.num_layers // 2
        # The first token's state is huge, and much the same in any text.
        params = SamplingParams(max_tokens=args.max_tokens, hidden_layers=[middle], logits_from=1)
        results = llm.generate(SENTENCES, params)

    means = np.stack([result.hidden_states[:, 0].mean(axis=0) for result in results])
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    for sentence, likeness in zip(SENTENCES, means @ means[0], strict=True):
        print(f"{likeness:.3f} {sentence}")
    print("The first reply's states have the shape", results[0].outputs[0].hidden_states.shape)


if __name__ == "__main__":
    main()
