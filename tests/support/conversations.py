"""Seeded conversations, in every shape that OpenAI's protocol allows."""

import itertools
import json

KEY = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
TOOLS = [
    {"type": "function", "function": {"name": "look", "description": "Look.", "parameters": KEY}}
]


def conversation(chance):
    """Each text is a word of its own. A result repeats its call's key."""
    words = (f"word{number}z" for number in itertools.count())

    def said(role):
        return {"role": role, "content": next(words)}

    messages = [said(chance.choice(["system", "developer"])) for _ in range(chance.randrange(3))]
    messages.append(said("user"))
    for _ in range(chance.randrange(5)):
        match chance.choice(["system", "user", "assistant", "calls", "calls"]):
            case "calls":
                keys = [next(words) for _ in range(chance.randint(1, 3))]
                calls = [
                    {"id": key, "function": {"name": "look", "arguments": json.dumps({"key": key})}}
                    for key in keys
                ]
                more = chance.choice([{}, {"content": None}, {"reasoning_content": "Hm."}])
                messages.append(said("assistant") | {"tool_calls": calls} | more)
                for key in chance.sample(keys, len(keys)):
                    messages.append({"role": "tool", "tool_call_id": key, "content": key.upper()})
            case role:
                messages.append(said(role))
    return messages if messages[-1]["role"] != "assistant" else [*messages, said("user")]


def faults_in(prompt, messages):
    faults = [m["content"] for m in messages if m["content"] and prompt.count(m["content"]) != 1]
    for calls in (each["tool_calls"] for each in messages if "tool_calls" in each):
        places = [prompt.find(call["id"].upper()) for call in calls]
        if places != sorted(places) or any(call["id"] not in prompt for call in calls):
            faults.append(f"the round of {calls[0]['id']}")
    return faults
