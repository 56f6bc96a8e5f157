"""Print a chat reply as it is generated."""

import argparse

from scaffold_cpu import LLM, SamplingParams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--max-tokens", type=int, default=256)
    args = parser.parse_args()

    with LLM(args.model) as llm:
        messages = [{"role": "user", "content": args.question}]
        params = SamplingParams(max_tokens=args.max_tokens, temperature=0.7)
        stream = llm.chat_async(messages, params, streaming=True)
        # In a coroutine, `async for` does the same.
        for result in stream:
            print(result.outputs[0].text_diff, end="", flush=True)

        reply = stream.outputs[0]
        print(f"\n[{len(reply.token_ids)} tokens, finish reason: {reply.finish_reason}]")


if __name__ == "__main__":
    main()
