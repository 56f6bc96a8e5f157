"""Checkpoints that think before they answer."""

from scaffold_cpu import SamplingParams
from scaffold_cpu.text.thinking import thinking_rule

from support.checkpoints import scripted_weights, write_checkpoint
from support.vocabularies import EOS, byte_ids, byte_level

TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "<s>assistant:{% if enable_thinking is false %}<think></think>\n\n{% endif %}"
)
MUSINGS = [" Maybe \\boxed{3}.", " Task: check.\n#### 3\n", " Hmm."]
REPLY = ["It is \\boxed{7}.", "\n#### 7", "\n ", "Task: more."]


def write_thinking_model(folder, *, special_markers=False):
    """It repeats `MUSINGS` for ever. Once its thinking has been closed, it writes `REPLY`."""
    pieces = ["<think>", *MUSINGS, "</think>", "\n\n", *REPLY]
    tokenizer = byte_level(extra_special_tokens=pieces)
    ids = {}
    for token in tokenizer["added_tokens"][-len(pieces) :]:
        token["special"] = special_markers and "think>" in token["content"]
        ids[token["content"]] = token["id"]
    # A token has one successor, so the chain is the thinking's, and then the reply's.
    chain = [*byte_ids(":"), *ids.values(), EOS]
    weights = scripted_weights(chain)
    last = chain.index(ids[MUSINGS[-1]])
    weights["lm_head.weight"][:, last] = 0
    weights["lm_head.weight"][ids[MUSINGS[0]], last] = 4
    write_checkpoint(folder, weights=weights, tokenizer=tokenizer)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def leaves_thinking_open(tokenizer, token_ids):
    return thinking_rule(tokenizer, token_ids, SamplingParams(), len(token_ids)).open
