"""Finding and downloading models, against a Hub on loopback."""

import json
import random
import re
from pathlib import Path

import huggingface_hub
import pytest
from engine.models.gguf_editing import rewrite
from gguf import GGMLQuantizationType, GGUFReader
from goldens.gguf.cases import PARTS, model_file
from huggingface_hub import constants
from scaffold_cpu import LLM, ModelLoadError, RequestError, Tokenizer
from scaffold_cpu.cli import main
from scaffold_cpu.hub.files import Needed
from scaffold_cpu.hub.location import locate
from support.checkpoints import random_weights, split_into_shards
from support.mock_hub import COMMIT, MockHub
from support.sampling import exactly
from support.waiting import run_python

REPO, GGUF_REPO = "owner/tiny", "owner/tiny-GGUF"
TOKENIZER_FILES = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
GGUF_FILES = [
    "tiny-Q4_K_M.gguf",
    "tiny-Q4_0.gguf",
    "tiny-Q4_0_4_4.gguf",
    "tiny-IQ4_0.gguf",
    "tiny.f16.gguf",
    "tiny.bf16.gguf",
    "mmproj-f16.gguf",
    "tiny-Q8_0.gguf",
    "imatrix/tiny-Q8_0.gguf",
    *(f"{head}-tiny-Q4_0.gguf" for head in ("mtp", "eagle3", "dflash", "dspark")),
    "Q2_K/tiny-00001-of-00002.gguf",
]


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    """A Hub with one safetensors model and one set of GGUF files, and an empty cache."""
    server = MockHub()
    folder = checkpoint()
    split_into_shards(folder, random_weights())
    (folder / "chat_template.jinja").write_text("from the file")
    for unneeded in ("README.md", "pytorch_model.bin", "consolidated.safetensors"):
        (folder / unneeded).write_text("not needed")
    server.publish(REPO, folder)
    server.repos[GGUF_REPO] = {name: name.encode() for name in GGUF_FILES}

    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server
    server.stop()


def gguf(tag):
    return locate(f"{GGUF_REPO}:{tag}", None, Needed.WEIGHTS).path


def test_only_the_needed_files_are_downloaded(hub, load, tiny_llm):
    llm = load(REPO)

    shards = {f"model-0000{n}-of-00002.safetensors" for n in (1, 2)}
    weights = {"config.json", "model.safetensors.index.json", *shards}
    assert sorted(hub.downloads) == sorted(TOKENIZER_FILES | weights)
    assert llm.generate("a", exactly(4)).outputs == tiny_llm.generate("a", exactly(4)).outputs


def test_a_tokenizer_downloads_no_weights(hub, load, tiny_dir):
    assert Tokenizer(REPO).chat_template == "from the file"
    assert load(tiny_dir, tokenizer=REPO).tokenizer.chat_template == "from the file"
    assert set(hub.downloads) == TOKENIZER_FILES


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_warm_cache_needs_no_network(hub, load, revision):
    load(REPO, revision=revision)
    hub.user_agents.clear()
    assert load(REPO, revision=revision).tokenizer.chat_template == "from the file"
    assert hub.user_agents == []


@pytest.mark.parametrize("offline_mode", [False, True])
def test_a_cached_model_generates_with_the_hub_gone(hub, load, monkeypatch, offline_mode):
    expected = load(REPO).generate("a", exactly(4)).outputs
    hub.stop()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline_mode)
    assert load(REPO).generate("a", exactly(4)).outputs == expected


def test_offline_mode_uses_the_cache_or_says_what_is_wrong(hub, load, monkeypatch):
    Tokenizer(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Tokenizer(REPO).vocab_size > 0
    with pytest.raises(ModelLoadError, match="HF_HUB_OFFLINE is set: unset it"):
        load(REPO)


@pytest.mark.skipif(
    not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="this client caches no listing"
)
def test_another_programs_partial_download_is_completed(hub, load):
    huggingface_hub.snapshot_download(REPO, allow_patterns=["*.json", "*.safetensors"])
    assert load(REPO).tokenizer.chat_template == "from the file"


def leave_a_bare_cache():
    names = ["config.json", "tokenizer.json", "model.safetensors.index.json"]
    for name in names + [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]:
        huggingface_hub.hf_hub_download(REPO, name)


def test_a_cache_with_only_the_required_files_is_completed_from_its_own_commit(hub, load):
    leave_a_bare_cache()
    hub.push(REPO, {"chat_template.jinja": b"from a later commit"})
    assert load(REPO).tokenizer.chat_template == "from the file"
    hub.user_agents.clear()
    load(REPO)
    assert hub.user_agents == []


def test_without_the_hub_such_a_cache_loads_with_a_warning(hub, load, caplog):
    leave_a_bare_cache()
    hub.stop()
    load(REPO)
    assert re.search("cannot be asked for generation_config.json.*chat_template", caplog.text)


def test_a_busy_hub_is_asked_again_but_not_for_ever(hub, load, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.busy = [503] * 99
    with pytest.raises(ModelLoadError, match="503.*try again"):
        load(REPO)
    hub.busy = [429, 503]
    assert load(REPO).tokenizer.chat_template == "from the file"


def test_a_push_during_the_download_mixes_no_commits(hub, load):
    def push_once(file):
        if file == "tokenizer_config.json":
            hub.push(REPO, {"model-00002-of-00002.safetensors": b"of another model"})

    hub.after_download = push_once
    load(REPO)
    assert locate(REPO, None, Needed.WEIGHTS).path.name == COMMIT != hub.commit


@pytest.mark.parametrize(
    ("changes", "options", "named"),
    [
        ({"model_type": "mamba"}, {}, "owner/tiny.*mamba"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "quantization_config"),
        ({}, {"max_seq_len": 10**8}, "max_seq_len"),
        ({}, {"quantisation": "q4"}, "quantisation"),
        ({}, {"quantization": "int4"}, "int4"),
        ({}, {"max_batch_size": 0}, "max_batch_size"),
    ],
)
def test_what_cannot_load_is_refused_before_any_weights(hub, changes, options, named):
    config = json.loads(hub.repos[REPO]["config.json"])
    hub.repos[REPO]["config.json"] = json.dumps(config | changes).encode()
    with pytest.raises((ModelLoadError, RequestError), match=named):
        LLM(REPO, **options)
    assert set(hub.downloads) <= {"config.json"}


@pytest.mark.parametrize("key", ["general.architecture", "tokenizer.ggml.pre"])
def test_a_gguf_file_is_refused_by_its_header_alone(hub, key, tmp_path, capsys):
    file = rewrite(model_file("llama"), tmp_path / "x.gguf", metadata={key: "runic"})
    hub.repos[GGUF_REPO]["tiny-Q4_0.gguf"], model = file.read_bytes(), f"{GGUF_REPO}:Q4_0"
    with pytest.raises(ModelLoadError, match=f"{model}.*runic"):
        LLM(model)
    (tmp_path / "problems.jsonl").write_text('{"question": "1+1?", "answer": 2}')
    problems = str(tmp_path / "problems.jsonl")
    for command in (["ask", "Why?", "--model"], ["serve"], ["eval", problems, "--model"]):
        assert main([*command, model]) != 0
        assert "runic" in capsys.readouterr().err
    assert hub.downloads == []


def test_a_type_in_a_later_part_is_refused_before_any_download(hub, tmp_path):
    hub.repos["owner/parts"] = {f"{name}.gguf": model_file(name).read_bytes() for name in PARTS}
    last = tmp_path / f"{PARTS[-1]}.gguf"
    last.write_bytes(model_file(PARTS[-1]).read_bytes())
    GGUFReader(last, "r+").tensors[0].field.parts[4][:] = GGMLQuantizationType.IQ3_S
    hub.repos["owner/parts"][last.name] = last.read_bytes()
    with pytest.raises(ModelLoadError, match="IQ3_S"):
        LLM("owner/parts:parts")
    assert hub.downloads == []


def test_settings_that_need_a_files_tensors_do_not_stop_its_download(hub, load, tmp_path):
    metadata = {"phi3.rope.scaling.type": "longrope"}
    file = rewrite(model_file("phi3_longrope_partial"), tmp_path / "x.gguf", metadata=metadata)
    hub.repos[GGUF_REPO]["tiny-Q4_0.gguf"] = file.read_bytes()
    assert load(f"{GGUF_REPO}:Q4_0").model_info.max_seq_len == 256


def test_a_gguf_model_in_parts_is_downloaded_whole(hub, load):
    parts = {f"BF16/{name}.gguf": model_file(name).read_bytes() for name in PARTS}
    hub.repos["owner/parts"] = parts
    outputs = load("owner/parts:BF16").generate("a", exactly(4)).outputs

    assert sorted(hub.downloads) == list(parts)
    assert outputs == load(model_file("qwen3_5")).generate("a", exactly(4)).outputs


@pytest.mark.parametrize(
    ("address", "name"),
    [
        (f"https://huggingface.co/{REPO}", REPO),
        (f"huggingface.co/{REPO}/", REPO),
        (f"https://huggingface.co/{REPO}/tree/main", REPO),
        (f"hf.co/{GGUF_REPO}:Q4_0", f"{GGUF_REPO}:Q4_0"),
        (
            f"https://huggingface.co/{GGUF_REPO}/resolve/main/imatrix/tiny-Q8_0.gguf?download=true",
            f"{GGUF_REPO}:imatrix/tiny-Q8_0.gguf",
        ),
    ],
)
def test_an_address_names_a_model_too(hub, address, name):
    assert locate(address, None, Needed.WEIGHTS).path == locate(name, None, Needed.WEIGHTS).path


@pytest.mark.parametrize("file", ["chat_template.jinja", "model-00002-of-00002.safetensors"])
def test_an_interrupted_download_says_so_and_carries_on_next_time(hub, load, monkeypatch, file):
    hub.breaks_off[file] = 0
    with monkeypatch.context() as patch, pytest.raises(ModelLoadError, match="try again"):
        patch.setattr("time.sleep", lambda seconds: None)  # The client pauses between retries.
        load(REPO)

    hub.breaks_off.clear()
    assert load(REPO).tokenizer.chat_template == "from the file"
    assert len(hub.downloads) == len(set(hub.downloads))


def test_offline_a_cache_that_lacks_one_file_names_it(hub, load, monkeypatch):
    load(REPO)
    folder = locate(REPO, None, Needed.WEIGHTS).path
    (folder / "model-00002-of-00002.safetensors").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelLoadError, match="model-00002-of-00002.safetensors is missing"):
        load(REPO)


def test_half_a_file_never_passes_for_a_cached_model(hub, monkeypatch):
    name, content = "tiny-Q4_K_M.gguf", random.Random(0).randbytes(4000)
    hub.repos[GGUF_REPO][name], hub.breaks_off[name] = content, 2000
    # Small enough that some of the file reaches the disk.
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 500)
    with monkeypatch.context() as patch:
        patch.setattr("time.sleep", lambda seconds: None)
        with pytest.raises(ModelLoadError, match="try again"):
            gguf("Q4_K_M")
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(ModelLoadError, match=":Q4_K_M is .* not completely in the cache"):
            gguf("Q4_K_M")

    hub.breaks_off.clear()
    assert gguf("Q4_K_M").read_bytes() == content


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    # The system's message quotes the path, which doubles a backslash.
    with pytest.raises(ModelLoadError, match=re.escape(repr(str(tmp_path / "cache"))[1:-1])):
        LLM(REPO)


def test_an_unreachable_hub_says_to_check_the_connection(hub):
    hub.stop()
    with pytest.raises(ModelLoadError, match="could not download owner/tiny.*connection"):
        LLM(REPO)


def test_missing_and_gated_models_say_what_to_do(hub):
    with pytest.raises(ModelLoadError, match="owner/typo is neither.*spelling.*HF_TOKEN"):
        LLM("owner/typo")
    with pytest.raises(ModelLoadError, match="no revision 'v9'"):
        LLM(REPO, revision="v9")
    hub.gated.add(REPO)
    with pytest.raises(ModelLoadError, match="gated: accept its terms.*HF_TOKEN"):
        LLM(REPO)


def test_a_model_in_another_format_is_refused_before_any_download(hub):
    del hub.repos[REPO]["model.safetensors.index.json"]
    with pytest.raises(ModelLoadError, match="no model.safetensors.*safetensors or GGUF"):
        LLM(REPO)
    assert hub.downloads == []


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("Q4_K_M", "tiny-Q4_K_M.gguf"),
        ("q4_0", "tiny-Q4_0.gguf"),
        ("F16", "tiny.f16.gguf"),
        ("imatrix/tiny-Q8_0.gguf", "imatrix/tiny-Q8_0.gguf"),
    ],
)
def test_a_tag_picks_one_gguf_file_and_later_finds_it_in_the_cache(hub, tag, file):
    path = gguf(tag)
    assert (path.name, path.read_text(), hub.downloads) == (Path(file).name, file, [file])
    hub.user_agents.clear()
    assert (gguf(tag), hub.user_agents) == (path, [])


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        (f"{GGUF_REPO}:Q4_K", "no GGUF file for 'Q4_K'. It has: .*tiny-Q4_K_M.gguf"),
        (f"{GGUF_REPO}:Q8_0", "several files .*imatrix/tiny-Q8_0.gguf, tiny-Q8_0.gguf"),
        (f"{GGUF_REPO}:Q2_K", "has no Q2_K/tiny-00002-of-00002.gguf"),
        (GGUF_REPO, "choose one as owner/tiny-GGUF:QUANT. It has: .*tiny-Q4_0.gguf"),
        (f"{REPO}:Q4_0", "no GGUF files"),
    ],
)
def test_an_absent_or_ambiguous_tag_lists_what_exists(hub, model, advice):
    with pytest.raises(ModelLoadError, match=advice):
        LLM(model)
    assert hub.downloads == []


def test_a_mistyped_path_suggests_its_neighbour_and_stays_off_the_network(hub, tmp_path):
    (tmp_path / "weights.gguf").touch()
    for typo, meant in [("modle0", "model0"), ("wieghts.gguf", "weights.gguf")]:
        advice = re.escape(f"{typo}. Did you mean {tmp_path / meant}?")
        for model in (tmp_path / typo, str(tmp_path / typo)):
            with pytest.raises(ModelLoadError, match=advice):
                LLM(model)
    for model in (
        "./absent",
        "absent.gguf",
        "a/b/c",
        "https://hf.co/o/r/blob/main/a.json",
        Path("owner/tiny"),
    ):
        with pytest.raises(ModelLoadError, match="no such file or folder"):
            LLM(model)
    assert hub.user_agents == []


@pytest.mark.parametrize("model", [None, "", 7])
def test_what_cannot_name_a_model_is_refused(model):
    with pytest.raises(RequestError, match="expected a Hub id, a folder or a file"):
        LLM(model)


def test_a_download_shows_progress_once_and_sends_no_telemetry(hub, tmp_path):
    script = """
        import os, sys
        del os.environ["HF_HUB_DISABLE_TELEMETRY"]
        sys.stderr.isatty = lambda: True
        from scaffold_cpu import LLM
        LLM(sys.argv[1])
        print("and again", file=sys.stderr)
        LLM(sys.argv[1])
    """
    env = {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "0",
    }
    cold, warm = run_python(script, REPO, env=env).stderr.split("and again\n")

    assert re.search(r"safetensors: 100%", cold)
    assert warm == ""
    sent = {item.split("/")[0] for agent in hub.user_agents for item in agent.split("; ")}
    assert sent <= {"unknown", "hf_hub", "python"}


@pytest.mark.parametrize("file", ["hf_quant_config.json", "adapter_config.json"])
def test_what_its_listing_shows_to_be_unusable_is_not_downloaded(hub, tmp_path, file):
    hub.repos[REPO][file] = b"{}"
    with pytest.raises(ModelLoadError, match=file):
        LLM(REPO)
    assert not list(tmp_path.glob("cache/**/*.safetensors"))
