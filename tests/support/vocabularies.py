"""Small tokenizer.json files in the two styles that real models use."""

import string

CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
SPECIAL_TOKENS = ("<unk>", "<s>", "</s>")
BOS, EOS = 1, 2


def byte_ids(text):
    """The ids that spell a text, or raw bytes, byte by byte. Both styles agree on these."""
    data = text.encode() if isinstance(text, str) else text
    return [len(SPECIAL_TOKENS) + byte for byte in data]


def byte_level(*, add_bos=False, extra_special_tokens=()):
    """GPT-2's style with no merges: the special tokens, one token per byte, then the extras."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    alphabet = [chr(byte if byte in printable else next(stand_ins)) for byte in range(256)]
    codec = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return _tokenizer(
        [*SPECIAL_TOKENS, *alphabet, *extra_special_tokens],
        special=[*SPECIAL_TOKENS, *extra_special_tokens],
        add_bos=add_bos,
        pre_tokenizer=codec,
        decoder=codec,
    )


def sentencepiece(words=("Paris",)):
    """Llama 2's style: `▁` for a space, byte fallback, a BOS, and a token for each of `words`."""
    merges = [[f"▁{word[:end]}", word[end]] for word in words for end in range(len(word))]
    pieces = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    pieces += [*string.ascii_letters, *(left + right for left, right in merges)]
    return _tokenizer(
        pieces,
        special=SPECIAL_TOKENS,
        add_bos=True,
        model={"merges": merges, "byte_fallback": True, "unk_token": "<unk>"},
        pre_tokenizer={
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": "first",
            "split": False,
        },
        decoder={
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
    )


def _tokenizer(pieces, *, special, add_bos, pre_tokenizer, decoder, model=None):
    vocab = {piece: token_id for token_id, piece in enumerate(pieces)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"id": "A", "type_id": 0}
    bos_processor = {
        "type": "TemplateProcessing",
        "single": [bos, {"Sequence": text}],
        "pair": [bos, {"Sequence": text}, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
    }
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": vocab[token], "content": token, "special": True, **flags} for token in special
        ],
        "normalizer": None,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": bos_processor if add_bos else None,
        "decoder": decoder,
        "model": {"type": "BPE", "vocab": vocab, "merges": [], **(model or {})},
    }
