"""The tokenizer and its chat templates."""

import copy
import json
import pickle
from datetime import datetime
from pathlib import Path

import pytest
from scaffold_cpu import ModelLoadError, RequestError, SamplingParams, Tokenizer
from support.checkpoints import write_json
from support.vocabularies import byte_level, sentencepiece

GOLDEN = Path(__file__).parents[1] / "goldens" / "smollm2_chat.json"
CHATS = json.loads(GOLDEN.read_text())["cases"]
HELLO = [{"role": "user", "content": "hello"}]
TOOLS = [{"type": "function", "function": {"name": "add"}}]


@pytest.fixture(scope="module")
def tokenizer(model_id):
    return Tokenizer(model_id)


@pytest.fixture
def tokenizer_with(tmp_path):
    """A tokenizer with no weights beside it, only the given settings and files."""

    def build(files=None, **config):
        write_json(tmp_path / "tokenizer.json", byte_level())
        write_json(tmp_path / "tokenizer_config.json", config)
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        return Tokenizer(tmp_path)

    return build


def render(tokenizer, messages=HELLO, **options):
    return tokenizer.apply_chat_template(messages, tokenize=False, **options)


def test_ids_follow_tokenizer_json(tokenizer):
    assert tokenizer.encode("Steps:\n\n1") == [21831, 42, 1116, 33]


def test_text_survives_a_round_trip(tokenizer):
    text = " naïve 🦙\r\n\t{x} 日本語<|im_end|>"
    ids = tokenizer.encode(text)

    assert ids[-1] == tokenizer.eos_token_id
    assert tokenizer.decode(ids) == text
    assert tokenizer.decode(ids, skip_special_tokens=True) == text.removesuffix("<|im_end|>")
    assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()


@pytest.mark.parametrize("text", [None, b"bytes", "half a pair \ud83e"], ids=ascii)
def test_what_is_not_text_is_refused(tokenizer, text):
    with pytest.raises(RequestError, match="must be a string of valid Unicode"):
        tokenizer.encode(text)


def test_copies_are_free_and_pickles_are_small(tokenizer):
    assert copy.deepcopy(tokenizer) is tokenizer
    pickled = pickle.dumps(tokenizer)
    assert len(pickled) < 2000
    assert pickle.loads(pickled).apply_chat_template(HELLO) == tokenizer.apply_chat_template(HELLO)


def test_a_pickle_does_not_depend_on_the_working_directory(tiny_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny_dir)
    original = Tokenizer("tokenizer.json")
    monkeypatch.chdir(tmp_path)
    assert pickle.loads(pickle.dumps(original)).encode("hi") == original.encode("hi")


@pytest.mark.parametrize("case", CHATS.values(), ids=list(CHATS))
def test_templates_render_byte_for_byte_as_in_transformers(tokenizer, case):
    assert tokenizer.apply_chat_template(tokenize=False, **case["arguments"]) == case["text"]


def test_templates_can_read_the_date(tokenizer):
    before = datetime.now().year
    year = render(tokenizer, chat_template="{{ strftime_now('%Y') }}")
    assert before <= int(year) <= datetime.now().year


def test_content_may_be_a_list_of_text_parts(tokenizer):
    parts = [{"type": "text", "text": text} for text in ("41", "", "7 ", "up")]
    messages = [{"role": "user", "content": parts}]
    apart = [{"role": "user", "content": "41\n7 up"}]
    assert render(tokenizer, messages) == render(tokenizer, apart)
    assert messages[0]["content"] is parts


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([], "non-empty list"),
        ("hello", "non-empty list"),
        (["hello"], r"messages\[0\] must be a dict"),
        ([*HELLO, {"content": "x"}], r"messages\[1\] must be a dict with a role"),
        ([{"role": "user"}], "content must be"),
        ([{"role": "user", "content": 7}], "content must be"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "each content part"),
    ],
)
def test_malformed_messages_are_refused(tokenizer, messages, complaint):
    with pytest.raises(RequestError, match=complaint):
        render(tokenizer, messages)


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("tool_use", "no chat template named"),
    ],
)
def test_a_failing_template_is_a_request_error(tokenizer, template, complaint):
    with pytest.raises(RequestError, match=complaint):
        render(tokenizer, chat_template=template)


def test_a_template_file_wins_over_the_config(tokenizer_with):
    tokenizer = tokenizer_with({"chat_template.jinja": "file"}, chat_template="config")
    assert render(tokenizer) == tokenizer.chat_template == "file"


@pytest.mark.parametrize("in_files", [False, True])
def test_named_templates_are_chosen_by_name_or_by_having_tools(tokenizer_with, in_files):
    named = {"default": "plain", "tool_use": "{{ tools[0].function.name }}", "rag": "documents"}
    if in_files:
        files = {f"additional_chat_templates/{n}.jinja": named[n] for n in ("tool_use", "rag")}
        tokenizer = tokenizer_with({**files, "chat_template.jinja": named["default"]})
    else:
        listed = [{"name": name, "template": source} for name, source in named.items()]
        tokenizer = tokenizer_with(chat_template=listed)

    assert render(tokenizer) == "plain"
    assert render(tokenizer, tools=TOOLS) == "add"
    assert render(tokenizer, chat_template="rag") == "documents"


def test_special_tokens_are_read_in_every_layout(tokenizer_with):
    tokenizer = tokenizer_with(
        {"special_tokens_map.json": '{"eos_token": "</s>"}'},
        bos_token={"__type": "AddedToken", "content": "<s>"},
        chat_template="{{ bos_token }}{{ eos_token }}",
    )
    assert render(tokenizer) == "<s></s>"


def test_chat_without_a_template_is_an_error_not_a_guess(tokenizer_with):
    with pytest.raises(RequestError, match="has no chat template"):
        render(tokenizer_with())


def test_a_broken_config_is_named(tokenizer_with):
    with pytest.raises(ModelLoadError, match="tokenizer_config.json: not a valid JSON"):
        tokenizer_with({"tokenizer_config.json": "{"})


@pytest.mark.filterwarnings("ignore:this chat template's tool calls")
def test_chat_passes_tools_and_variables_to_the_template(tiny_llm):
    template = "{{ tools[0].function.name }} {{ mood }} {{ messages[0].content }}"
    options = {"chat_template": template, "mood": "calm"}
    nothing = SamplingParams(max_tokens=0)
    result = tiny_llm.chat(HELLO, nothing, tools=TOOLS, chat_template_kwargs=options)
    assert tiny_llm.tokenizer.decode(result.prompt_token_ids) == f"add calm {HELLO[0]['content']}"


def test_tools_that_the_template_would_drop_draw_a_warning(tokenizer):
    with pytest.warns(UserWarning, match="does not show tools"):
        render(tokenizer, tools=TOOLS)


def test_the_tokenizer_option_replaces_the_models_own(load, checkpoint):
    other = checkpoint(tokenizer=sentencepiece())
    (other / "chat_template.jinja").write_text("other")
    model = checkpoint()
    (model / "tokenizer.json").unlink()

    for source in (other, str(other / "tokenizer.json")):
        tokenizer = load(model, tokenizer=source).tokenizer
        assert tokenizer.token_to_id("▁Paris") is not None
        assert render(tokenizer) == "other"
