"""Record what transformers gives for SmolLM2-135M-Instruct, so that the tests need no torch.

Run `python tests/goldens/smollm2.py` in an environment with torch and transformers.
"""

import json
import random
from pathlib import Path

import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).parent
NEW_TOKENS = 8
ALTERNATIVES = 5

USER = {"role": "user", "content": "  Is 3 < 5? 🦙 {{ not a template }}\n"}
ASSISTANT = {"role": "assistant", "content": "Yes, because "}
TOOL = {"type": "function", "function": {"name": "é<b>", "parameters": {"b": "x<y", "a": 1}}}
CHATS = {
    "own template": {"conversation": [USER], "add_generation_prompt": True},
    "system message": {"conversation": [{"role": "system", "content": "Be brief."}, USER]},
    "continued": {"conversation": [USER, ASSISTANT], "continue_final_message": True},
    "continued and trimmed": {
        "conversation": [USER, ASSISTANT],
        "continue_final_message": True,
        "chat_template": "{% for m in messages %}{{ m.content | trim }}|{% endfor %}",
    },
    "python methods": {
        "conversation": [USER],
        "chat_template": "{{ messages[0].content.lstrip().split('?')[0].upper() }}",
    },
    "tojson": {
        "conversation": [USER],
        "tools": [TOOL],
        "chat_template": "{{ tools | tojson }}{{ tools[0] | tojson(indent=2) }}"
        "{{ tools | tojson(ensure_ascii=True, sort_keys=True, separators=(',', ':')) }}",
    },
    "generation block": {
        "conversation": [USER, ASSISTANT],
        "chat_template": "{% for m in messages %}{% generation %}<{{ m.content }}>"
        "{% endgeneration %}{% endfor %}",
    },
    "whitespace and loop controls": {
        "conversation": [USER, ASSISTANT],
        "chat_template": "  {% for m in messages %}\n    {% if loop.last %}{% break %}{% endif %}\n"
        "  {{ m.role }}\n  {% endfor %}\nend\n",
    },
    "variables": {
        "conversation": [USER],
        "enable_thinking": False,
        "chat_template": "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ unk_token }}"
        "{{ sep_token }} {{ tools }} {{ documents }} {{ enable_thinking }}",
    },
}


def long_text():
    """The licence's lines in a fixed random order, because the model knows it by heart."""
    text = (HERE.parents[1] / "LICENSE").read_text(encoding="utf-8")
    lines = [line.strip() for line in text.splitlines()]
    random.Random(0).shuffle(lines)
    return "\n".join(lines)


@torch.inference_mode()
def score(model, prompt):
    output = model(torch.tensor([prompt]))
    logprobs = output.logits[0].log_softmax(-1)
    case = {
        "prompt": prompt,
        "prompt_logprobs": [round(logprobs[i, t].item(), 5) for i, t in enumerate(prompt[1:])],
        "greedy_top_logprobs": [],
    }
    for _ in range(NEW_TOKENS):
        values, ids = output.logits[0, -1].log_softmax(-1).topk(ALTERNATIVES)
        top = [[i.item(), round(value.item(), 5)] for i, value in zip(ids, values, strict=True)]
        case["greedy_top_logprobs"].append(top)
        output = model(ids[None, :1], past_key_values=output.past_key_values)
    return case


def write(name, cases):
    content = {"model": MODEL, "transformers": transformers.__version__, "cases": cases}
    (HERE / name).write_text(json.dumps(content, separators=(",", ":")) + "\n")


def main():
    chat = transformers.AutoTokenizer.from_pretrained(MODEL)
    write(
        "smollm2_chat.json",
        {
            name: {"arguments": case, "text": chat.apply_chat_template(tokenize=False, **case)}
            for name, case in CHATS.items()
        },
    )

    # AutoTokenizer departs from tokenizer.json on some texts, so ids come from the file itself.
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    short = "A baker has 12 trays of 8 rolls and sells 70. The number of rolls left is"
    prompts = {"short": tokenizer.encode(short).ids, "long": tokenizer.encode(long_text()).ids}
    write("smollm2_logprobs.json", {n: score(model, ids[:2000]) for n, ids in prompts.items()})


if __name__ == "__main__":
    main()
