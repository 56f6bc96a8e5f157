"""An agent: the model calls a tool, reads the result and answers."""

import argparse
import json

from scaffold_cpu import LLM, SamplingParams, ToolCall

QUESTION = "What is 1234 times 567?"


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


FUNCTIONS = {function.__name__: function for function in (multiply, add)}
OPERANDS = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
    "required": ["a", "b"],
}
# With `strict`, a grammar holds the arguments of every call to the schema.
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": function.__doc__,
            "parameters": OPERANDS,
            "strict": True,
        },
    }
    for name, function in FUNCTIONS.items()
]


def run(call: ToolCall) -> dict[str, str]:
    value = FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
    print(f"{call.function.name}({call.function.arguments}) = {value}")
    return {"role": "tool", "tool_call_id": call.id, "content": str(value)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--max-calls", type=int, default=1, help="raise it for a larger model")
    args = parser.parse_args()

    params = SamplingParams(max_tokens=args.max_tokens)
    messages = [{"role": "user", "content": args.question}]
    with LLM(args.model) as llm:
        # Left to itself, a small model guesses instead of calling, or never stops calling.
        for choice in ["required", *["auto"] * (args.max_calls - 1), "none"]:
            reply = llm.chat(
                messages, params, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False
            ).outputs[0]
            if not reply.tool_calls:
                break
            messages += [reply.to_message(), *map(run, reply.tool_calls)]

    print(reply.text)
    if reply.finish_reason == "length":
        print("[cut off: raise --max-tokens]")


if __name__ == "__main__":
    main()
