"""Hold a model to a list of choices, a regular expression and a JSON schema."""

import argparse

from scaffold_cpu import LLM, GuidedDecodingParams, SamplingParams

REVIEW = "We ate at Luigi's on 2024-03-09. The pasta was superb, so I give it 5 stars!"
SCHEMA = {
    "type": "object",
    "properties": {
        "restaurant": {"type": "string", "maxLength": 30},
        "stars": {"type": "integer", "minimum": 1, "maximum": 5},
    },
    "required": ["restaurant", "stars"],
    "additionalProperties": False,
}
# The model never sees a guide, so each question also says what form the answer has.
QUESTIONS = {
    "Is it positive or negative?": GuidedDecodingParams(choice=["positive", "negative"]),
    "What is the date, as YYYY-MM-DD?": GuidedDecodingParams(regex="[0-9]{4}(-[0-9]{2}){2}"),
    "Give the restaurant and the stars as JSON.": GuidedDecodingParams(json=SCHEMA),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("review", nargs="?", default=REVIEW)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--max-tokens", type=int, default=64)
    args = parser.parse_args()

    with LLM(args.model) as llm:
        # Started together, the requests share a batch and the work of reading the review.
        results = {
            question: llm.chat_async(
                [{"role": "user", "content": f"Review: {args.review}\n{question}"}],
                SamplingParams(max_tokens=args.max_tokens, guided_decoding=guide),
            )
            for question, guide in QUESTIONS.items()
        }
        for question, result in results.items():
            output = result.result().outputs[0]
            note = " [cut off: raise --max-tokens]" if output.finish_reason == "length" else ""
            print(f"{question}\n  {output.text}{note}")


if __name__ == "__main__":
    main()
