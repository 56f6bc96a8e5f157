"""What tells one engine's bits from another's."""

import hashlib
import json
from dataclasses import fields

import numpy as np
import pytest
from scaffold_cpu import LLM, ModelLoadError, _native
from scaffold_cpu.engine.identity import engine_identity
from scaffold_cpu.engine.options import EngineOptions
from support.checkpoints import random_weights, split_into_shards, write_json, write_safetensors
from support.sampling import exactly
from support.vocabularies import byte_level


def identity(model, tokenizer=None, **options):
    return engine_identity(EngineOptions(model, tokenizer=tokenizer, **options))


def differences(a, b):
    return {name for name in a if a[name] != b[name]}


def test_it_follows_contents_and_arithmetic_and_nothing_else(tiny_dir, checkpoint, monkeypatch):
    own, other_tokens = identity(tiny_dir), checkpoint(tokenizer=byte_level(add_bos=True))

    assert json.loads(json.dumps(own)) == own == identity(checkpoint(), num_threads=1)
    assert differences(own, identity(checkpoint(weights=random_weights(seed=1)))) == {"weights"}
    assert differences(own, identity(tiny_dir, other_tokens)) == {"tokenizer"}
    changed = identity(tiny_dir, quantization="q4", max_seq_len=9, tensor_parallel_size=2)
    assert differences(own, changed) == {"quantization", "max_seq_len", "tensor_parallel_size"}
    monkeypatch.setenv("SCAFFOLD_CPU_ISA", "portable")
    assert identity(tiny_dir)["isa"] == "portable"


def test_every_shard_counts(checkpoint):
    last = split_into_shards(folder := checkpoint(), random_weights())[-1]
    before = identity(folder)
    last.write_bytes(last.read_bytes()[:-1] + b"!")
    assert differences(before, identity(folder)) == {"weights"}

    last.unlink()
    with pytest.raises(ModelLoadError, match=last.name):
        identity(folder)


def test_an_edit_that_leaves_no_trace_in_timestamps_is_seen(checkpoint):
    folder = checkpoint()
    weights, digests = np.memmap(folder / "model.safetensors", np.uint8, "r+"), set()
    for byte in range(3):
        weights[-1] = byte
        digests.add(identity(folder)["weights"])
    assert len(digests) == 3


def test_a_run_of_the_last_release_knows_a_local_model_by_its_sha256(tiny_dir):
    files = (tiny_dir / name for name in ("config.json", "model.safetensors"))
    listed = " ".join(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)
    older = engine_identity(EngineOptions(tiny_dir), by_sha256=True)
    assert older["weights"] == hashlib.sha256(listed.encode()).hexdigest()


def test_weights_that_change_while_they_load_get_no_store(checkpoint, store, monkeypatch, caplog):
    folder, load = checkpoint(), _native.Engine

    def load_then_replace(*arguments):
        started = load(*arguments)
        write_safetensors(folder / "new", random_weights(seed=1))
        (folder / "new").replace(folder / "model.safetensors")
        return started

    monkeypatch.setattr(_native, "Engine", load_then_replace)
    LLM(folder, sample_store=store).shutdown()

    assert "changed while" in caplog.text and not store.exists()


def test_every_option_but_the_names_of_files_says_whether_it_changes_bits():
    silent = [each.name for each in fields(EngineOptions) if "bits" not in each.metadata]

    assert silent == ["model", "revision", "tokenizer"]


def test_a_token_that_is_newly_suppressed_is_not_replayed(checkpoint, store):
    def first_token():
        with LLM(folder, sample_store=store) as llm:
            return llm.generate([5], exactly(1)).outputs[0].token_ids[0]

    folder = checkpoint()
    before = first_token()
    write_json(folder / "generation_config.json", {"suppress_tokens": [before]})

    assert first_token() != before
