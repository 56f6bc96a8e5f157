"""Older spellings and small faults that published checkpoints have."""

import json

import gguf
import numpy as np
import pytest
from engine.models.comparison import logits_of
from engine.models.gguf_editing import rewrite
from goldens.families.cases import CASES, Case
from goldens.gguf.cases import model_file, tokenizer_file
from scaffold_cpu import LLM, EngineError, ModelLoadError, SamplingParams, Tokenizer
from scaffold_cpu.hub import advised_sampling
from support.checkpoints import random_weights, write_checkpoint
from support.vocabularies import byte_level


def logits(model):
    with LLM(model, quantization="none") as llm:
        return logits_of(llm, list(range(10, 90)))


def vocabulary(file):
    fields = gguf.GGUFReader(file).fields
    return [fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "token_type")]


def test_layer_types_override_mistrals_window(tmp_path_factory):
    def mistral(**settings):
        return logits(Case("mistral", settings).write(tmp_path_factory.mktemp("mistral")))

    unlimited = mistral(sliding_window=None)
    assert np.array_equal(mistral(layer_types=["full_attention"] * 2), unlimited)
    assert not np.allclose(mistral(), unlimited)


def test_phi3s_old_name_for_longrope_is_understood(tmp_path):
    folder = CASES["phi3_longrope_long"].write(tmp_path)
    expected = logits(folder)
    config = json.loads((folder / "config.json").read_text())
    scaling = config.get("rope_scaling") or config["rope_parameters"]
    scaling.pop("rope_type", None)
    scaling["type"] = "yarn"
    (folder / "config.json").write_text(json.dumps(config))
    assert np.array_equal(logits(folder), expected)


@pytest.mark.parametrize("key", ["llama.rope.scale_linear", "llama.rope.scaling.factor"])
def test_a_gguf_rope_factor_without_a_type_is_linear(key, tmp_path):
    typed = {"llama.rope.scaling.factor": 4.0, "llama.rope.scaling.type": "linear"}
    expected = logits(rewrite(model_file("llama"), tmp_path / "typed.gguf", metadata=typed))
    bare = rewrite(model_file("llama"), tmp_path / "bare.gguf", metadata={key: 4.0})
    assert np.array_equal(logits(bare), expected)
    assert not np.allclose(logits(model_file("llama")), expected)


@pytest.mark.parametrize("kind", [gguf.TokenType.USER_DEFINED, gguf.TokenType.NORMAL])
def test_a_gguf_turn_end_stops_generation_even_if_typed_as_ordinary(tmp_path, kind):
    tokens, types = vocabulary(model_file("llama"))
    turn_end = tokens.index("<|im_end|>")
    types[turn_end] = int(kind)
    metadata = {"tokenizer.ggml.token_type": types, "tokenizer.ggml.eos_token_id": 0}
    with LLM(rewrite(model_file("llama"), tmp_path / "edited.gguf", metadata=metadata)) as llm:
        assert turn_end in llm.model_info.end_ids
        assert llm.tokenizer.encode("<|im_end|>", add_special_tokens=False) == [turn_end]


def test_a_gguf_files_advice_on_sampling_is_read(tmp_path):
    advice = {"general.sampling.top_p": 0.95, "general.sampling.top_k": 64}
    file = rewrite(model_file("llama"), tmp_path / "advised.gguf", metadata=advice)
    assert advised_sampling(file, None) == {"top_p": 0.95, "top_k": 64}


def test_a_first_token_that_only_the_config_asks_for_is_added_once(checkpoint):
    config = {"add_bos_token": True, "bos_token": {"content": "<s>"}}
    for has_template in (False, True):
        folder = checkpoint(tokenizer=byte_level(add_bos=has_template))
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        tokenizer = Tokenizer(folder)
        assert tokenizer.decode(tokenizer.encode("ab")) == "<s>ab"


def test_an_adapter_beside_the_weights_is_refused(checkpoint):
    ((folder := checkpoint()) / "adapter_config.json").write_text("{}")
    with pytest.raises(ModelLoadError, match="LoRA adapter.*merge_and_unload"):
        LLM(folder)


def test_phi3s_gguf_markers_swallow_the_whitespace_after_them(tmp_path):
    plain = tokenizer_file("sentencepiece-llama")
    phi3 = rewrite(plain, tmp_path / "phi3.gguf", metadata={"general.architecture": "phi3"})
    assert Tokenizer(phi3).encode("</s>\nHi") == Tokenizer(phi3).encode("</s>Hi")
    assert Tokenizer(plain).encode("</s>\nHi") != Tokenizer(plain).encode("</s>Hi")


def test_another_models_tokenizer_is_refused(tiny_dir, model_dir):
    with pytest.raises(ModelLoadError, match="do not belong together"):
        LLM(tiny_dir, tokenizer=model_dir)


def with_nan(folder, name):
    weights = random_weights()
    weights[name] = weights[name].copy()
    weights[name].flat[3] = np.nan
    return write_checkpoint(folder / "model", weights=weights)


@pytest.mark.parametrize("part", ["k_proj", "v_proj"])
def test_nan_weights_that_the_cache_would_hide_are_refused(part, tmp_path):
    with pytest.raises(ModelLoadError, match=f"{part}.*NaN"):
        LLM(with_nan(tmp_path, f"model.layers.0.self_attn.{part}.weight"))


def test_nan_context_logits_fail_the_request(tmp_path):
    params = SamplingParams(max_tokens=0, return_context_logits=True)
    model = with_nan(tmp_path, "model.layers.0.mlp.up_proj.weight")
    with LLM(model) as llm, pytest.raises(EngineError, match="NaN"):
        llm.generate([1, 2, 3], params)
