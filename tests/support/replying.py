"""Checkpoints that give one fixed reply to any chat, and templates in the tool-calling styles."""

from support.checkpoints import scripted_weights, write_checkpoint
from support.vocabularies import CHAT_TEMPLATE, EOS, byte_ids, byte_level

HERMES_TEMPLATE = (
    "{% if tools %}<s>system\n{{ tools | tojson }}</s>\n{% endif %}"
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content + '' }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}</s>\n{% endfor %}<s>assistant\n"
    "{% if think == 'open' %}<think>\n{% elif think == 'closed' %}<think></think>\n{% endif %}"
)
LLAMA3_TEMPLATE = (
    "{% if tools %}<s>system\n{{ tools | tojson }}</s>\n{% endif %}"
    "{% for message in messages %}<s>{{ 'ipython' if message.role == 'tool' else message.role }}\n"
    "{% if 'tool_calls' in message %}{% set call = message.tool_calls[0].function %}"
    '{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}'
    "{% else %}{{ message.content }}{% endif %}</s>\n{% endfor %}"
    "{{ '<s>assistant\\n' }}"
)

ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Add two digits.",
        "parameters": {
            "type": "object",
            "properties": {name: {"type": "integer", "minimum": 0, "maximum": 9} for name in "ab"},
            "required": ["a", "b"],
        },
    },
}
NOW = {"type": "function", "function": {"name": "now", "description": "Tell the time."}}

THINKING_CALL = [
    "<think>",
    "\nTwo and",
    " three.\n",
    "</think>",
    "\n\nLet me add.\n",
    "<|noise|>",
    "<tool_call>",
    '\n{"name": "add", ',
    '"arguments": {"a": 2, "b": 3}}\n',
    "</tool_call>",
]


def write_replying_model(folder, pieces, *, special=(), template=CHAT_TEMPLATE):
    """After a newline, the model writes `pieces`, which are a token each, and then stops."""
    tokenizer = byte_level(extra_special_tokens=pieces)
    added = tokenizer["added_tokens"][-len(pieces) :]
    for token in added:
        token["special"] = token["content"] in special
    chain = [*byte_ids("\n"), *(token["id"] for token in added), EOS]
    write_checkpoint(folder, weights=scripted_weights(chain), tokenizer=tokenizer)
    (folder / "chat_template.jinja").write_text(template)
    return folder
