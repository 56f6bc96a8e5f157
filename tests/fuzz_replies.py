"""`make fuzz`: any reply is read without an error, and alike however it is cut into pieces."""

import json
import sys

import atheris

with atheris.instrument_imports(include=["scaffold_cpu"]):
    from scaffold_cpu.text import thinking
    from scaffold_cpu.text.chat.formats import FORMATS, GPT_OSS
    from scaffold_cpu.text.chat.parser import ChannelParser, ReplyFormat, ReplyParser, ThinkingState
    from scaffold_cpu.text.chat.tools import read_tool_use

PARAMETERS = {"properties": {"a": {"type": "string"}, "b": {}}}
USE = read_tool_use(
    [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}], "auto", True
)
CALL = {"name": "f", "arguments": {"a": "x", "b": [1.5, {"k": None}]}}
SPELLINGS = (thinking.THINK, thinking.GEMMA, thinking.HARMONY)


def parsed(format, pieces):
    parser = (ChannelParser if format.spelling is thinking.HARMONY else ReplyParser)(format)
    content = reasoning = ""
    for piece, final in [*((piece, False) for piece in pieces), ("", True)]:
        content += parser.feed(piece, [], final=final)
        reasoning += parser.new_reasoning
    return content, reasoning, [call.function.arguments for call in parser.tool_calls]


def check(data):
    if len(data) < 2:
        return
    calls, state = FORMATS[data[0] % len(FORMATS)], list(ThinkingState)[data[1] % 3]
    spelling = thinking.HARMONY if calls is GPT_OSS else SPELLINGS[data[1] // 3 % 2]
    # A high byte stands for a marker or a piece of a call, which chance would never spell.
    call = calls.show([CALL])
    words = [call, *spelling.tokens, spelling.start, spelling.end, *calls.markers, "é", "\\ud83d"]
    words += [part for at in range(1, len(call), 5) for part in (call[:at], call[at:])]
    text = "".join(chr(byte) if byte < 128 else words[byte % len(words)] for byte in data[2:])

    format = ReplyFormat(thinking=state, calls=calls, use=USE, spelling=spelling)
    whole = parsed(format, [text])
    assert whole == parsed(format, [text[at : at + 3] for at in range(0, len(text), 3)]), text
    for arguments in whole[2]:
        assert json.loads(arguments.encode(), parse_constant=int).keys() <= {"a", "b"}, text
    assert 0 <= thinking.split_thinking(text).reply_start <= len(text), text


atheris.Setup([*sys.argv, "-max_len=48", "-artifact_prefix=target/"], check)
atheris.Fuzz()
