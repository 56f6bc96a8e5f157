"""Write the tiny random checkpoints, and what transformers computes from them in f32.

Run `python -m goldens.families.make` in tests/, with benchmarks/requirements.txt installed.
Given the names of checkpoints, it makes only those anew.
"""

import json
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from .cases import (
    CASES,
    CHECKPOINTS,
    EXPECTED,
    FAMILIES,
    GENERATOR_CASES,
    GREEDY_TOKENS,
    HERE,
    REAL_GPT2,
    STATES_EVERY,
    VOCAB_SIZE,
    kept_logits,
)
from .weights import EDITS, random_weights

POSITIONS = 200
# Two cases that mean different things must differ by far more than the tests' tolerance.
VISIBLE_DIFFERENCE = 0.05

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<extra_0>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROSE = (
    "The ferry leaves the island at seven, and the baker is always the first on board. She "
    "carries 24 loaves for the market on the mainland, where each sells for three coins. When "
    "the weather is bad the crossing takes twice as long, and the bread is cold by the time it "
    "arrives. Nobody has ever complained. In the evening she counts what is left, writes the "
    "number in a small green book, and walks back down to the harbour to wait for the last boat."
)


class Qwen2ForProcessRewardModel(transformers.Qwen2PreTrainedModel):
    """transformers lacks this class: Qwen2.5-Math-PRM brings it along as remote code."""

    def __init__(self, config):
        super().__init__(config)
        width = config.hidden_size
        self.model = transformers.Qwen2Model(config)
        self.score = torch.nn.Sequential(
            torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, 2)
        )
        self.post_init()


class Qwen2ForRewardModel(transformers.Qwen2PreTrainedModel):
    """Likewise for the value head of Skywork's process reward models."""

    def __init__(self, config):
        super().__init__(config)
        self.model = transformers.Qwen2Model(config)
        self.v_head = torch.nn.ModuleDict({"summary": torch.nn.Linear(config.hidden_size, 1)})
        self.post_init()

    def score(self, hidden):
        return self.v_head.summary(hidden)


def model_class(config):
    remote = {kind.__name__: kind for kind in (Qwen2ForProcessRewardModel, Qwen2ForRewardModel)}
    name = config.architectures[0]
    return remote.get(name) or getattr(transformers, name)


def write_json(file, value):
    file.write_text(json.dumps(value, indent=2) + "\n")


def write_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([PROSE], trainer)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {
        "tokenizer_class": "GPT2Tokenizer",
        "bos_token": "<|endoftext|>",
        "eos_token": "<|im_end|>",
        "chat_template": CHAT_TEMPLATE,
    }
    write_json(folder / "tokenizer_config.json", config)


def write_checkpoint(folder, config):
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", config)
    write_tokenizer(folder)
    seed = zlib.crc32(folder.name.encode())
    settings = transformers.AutoConfig.from_pretrained(folder)
    torch.manual_seed(seed)
    weights = random_weights(model_class(settings)(settings), seed)
    for edit in EDITS.get(folder.name, ()):
        edit(weights)
    stored = {n: w.to(torch.bfloat16) if w.is_floating_point() else w for n, w in weights.items()}
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    is_packed = hasattr(config, "quantization_config")
    options = (
        {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if is_packed else {}
    )
    model, report = model_class(config).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
        **options,
    )
    assert not report["missing_keys"], report
    return model.float()


@torch.inference_mode()
def logits_of(model, token_ids):
    """One row for each token, from a reward model too."""
    inputs = torch.tensor([list(token_ids)])
    if hasattr(model, "score"):
        return model.score(model.base_model(inputs).last_hidden_state)[0].numpy()
    return model(inputs, use_cache=False).logits[0].numpy()


@torch.inference_mode()
def states_of(model, token_ids):
    """Every layer's, at some positions. `output_hidden_states` would normalise the last."""
    layers = getattr(model.base_model, "layers", None) or model.base_model.h
    states = []

    def keep(given):
        states.append((given[0] if isinstance(given, tuple) else given)[0, ::STATES_EVERY].clone())

    hooks = [layers[0].register_forward_pre_hook(lambda _, inputs: keep(inputs))]
    hooks += [layer.register_forward_hook(lambda _, __, output: keep(output)) for layer in layers]
    model.base_model(torch.tensor([list(token_ids)]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(states, dim=1).numpy()


def greedy(model, token_ids):
    """Overwrite tokens after a short prompt. Length stays fixed, since longrope depends on it."""
    prompt = min(32, len(token_ids) - GREEDY_TOKENS)
    tokens, log_probs = list(token_ids), []
    for position in range(prompt, prompt + GREEDY_TOKENS):
        row = torch.from_numpy(logits_of(model, tokens)[position - 1]).log_softmax(-1)
        best = row.topk(2)
        assert best.values[0] - best.values[1] > 1e-4, "a tie: rounding could pick either token"
        tokens[position] = int(best.indices[0])
        log_probs.append(float(best.values[0]))
    return {
        "greedy_ids": np.array(tokens[: prompt + GREEDY_TOKENS], dtype=np.uint16),
        "greedy_log_probs": np.array(log_probs, dtype=np.float32),
    }


def expected_values(model, token_ids, *, generates=True):
    return {
        "ids": np.array(token_ids, dtype=np.uint16),
        "logits": kept_logits(logits_of(model, token_ids)),
        **(greedy(model, token_ids) if generates else {}),
    }


def random_ids(vocab_size, count=POSITIONS):
    return np.random.default_rng(0).integers(vocab_size, size=count).tolist()


def save_expected(file, values_by_case, *, keep_others=False):
    arrays = {
        f"{case}.{name}": array
        for case, values in values_by_case.items()
        for name, array in values.items()
    }
    np.savez_compressed(file, **(dict(np.load(file)) | arrays if keep_others else arrays))


def difference(first, second):
    rows = min(len(first["ids"]), len(second["ids"]))
    return np.abs(first["logits"][:rows] - second["logits"][:rows]).max()


def main(only):
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    for name in only or CHECKPOINTS:
        write_checkpoint(HERE / name, CHECKPOINTS[name])

    expected = {}
    for name, case in CASES.items():
        if only and case.checkpoint not in only:
            continue
        ids = random_ids(VOCAB_SIZE, case.max_seq_len - 1 if case.max_seq_len else POSITIONS)
        with tempfile.TemporaryDirectory() as folder:
            model = load(case.write(Path(folder)))
            values = expected_values(model, ids, generates=name in GENERATOR_CASES)
            if name in FAMILIES:
                values["states"] = states_of(model, ids)
        if case.same_as:
            assert difference(values, expected[case.same_as]) == 0, name
            continue
        for other, others in expected.items():
            if CASES[other].checkpoint == case.checkpoint:
                assert difference(values, others) > VISIBLE_DIFFERENCE, (name, other)
        expected[name] = values

    if not only:
        ids = Tokenizer.from_pretrained(REAL_GPT2).encode(PROSE).ids
        expected["real_gpt2"] = expected_values(load(REAL_GPT2), ids)
    save_expected(EXPECTED, expected, keep_others=bool(only))


if __name__ == "__main__":
    main(sys.argv[1:])
