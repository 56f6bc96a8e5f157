"""Whatever befalls the file costs speed and one warning."""

import os
import random
import signal
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from engine.store.stores import SEEDED, count_rows, run, sql
from scaffold_cpu import LLM, GenerationStep, RequestError
from scaffold_cpu.engine import default_store_path
from scaffold_cpu.engine.store import database
from scaffold_cpu.engine.store.database import CACHE_VARIABLE, LIMIT_VARIABLE, Database
from scaffold_cpu.engine.store.record import PromptReport, SampleRecord
from support.processes import IS_WINDOWS, not_on_windows
from support.waiting import run_python

REQUESTS = [([5, 6, 7], replace(SEEDED, seed=seed)) for seed in range(4)]
CHILD = """
import sys
from scaffold_cpu import LLM, SamplingParams
llm = LLM(sys.argv[1], sample_store=sys.argv[2], num_threads=1)
def generate(seed):
    params = SamplingParams(max_tokens=12, temperature=1.0, seed=seed, ignore_eos=True)
    return llm.generate([5, 6, 7], params).outputs[0].token_ids
"""


@pytest.fixture(scope="module")
def expected(tiny_dir):
    return run(tiny_dir, None, *REQUESTS)[0]


@pytest.fixture
def survives(tiny_dir, store, expected, caplog):
    """Checks the results and the one warning, and gives the tokens generated and replayed."""

    def check(cause):
        caplog.clear()
        steps, cost = run(tiny_dir, store, *REQUESTS)
        assert steps == expected
        [warning] = caplog.messages
        assert str(store) in warning and cause in warning
        return cost

    return check


def with_logits(data):
    return SampleRecord(PromptReport(0, None, np.frombuffer(data, np.float32).reshape(1, -1)))


def record_of(length):
    rng = random.Random(length)
    step = GenerationStep(
        request_id=0, index=0, token_id=rng.getrandbits(32), log_prob=-0.5, text="é"
    )
    return SampleRecord(PromptReport(0), [step] * length)


@pytest.mark.parametrize("content", [b"x", b"notes\n" * 500, "database"])
def test_a_file_that_is_not_ours_is_left_alone(content, store, survives):
    store.parent.mkdir()
    if content == "database":
        sql(store, "CREATE TABLE samples (own)")
    else:
        store.write_bytes(content)
    before = store.read_bytes()

    assert survives("not a") == (48, 0)
    assert store.read_bytes() == before and list(store.parent.iterdir()) == [store]


def test_a_path_that_cannot_be_a_file(store, survives):
    store.parent.write_text("in the way")
    survives("exists")
    store.parent.unlink()
    store.mkdir(parents=True)
    survives("not a sample store")


def test_a_newer_format_is_left_alone(tiny_dir, store, survives):
    run(tiny_dir, store, *REQUESTS)
    sql(store, "PRAGMA user_version = 2")
    before = store.read_bytes()

    assert survives("version 2") == (48, 0)
    assert store.read_bytes() == before


@pytest.mark.parametrize(
    "damage",
    ["record = substr(record, 2)", "record = 7", "progress = 9999", "checksum = 'x'"]
    + ["(checksum, record) = (SELECT checksum, record FROM samples WHERE id = 1)"],
)
def test_a_damaged_sample_is_computed_again_and_mended(damage, tiny_dir, store, survives):
    run(tiny_dir, store, *REQUESTS)
    sql(store, f"UPDATE samples SET {damage} WHERE id = 2")

    assert survives("damaged") == (12, 36)
    assert run(tiny_dir, store, *REQUESTS)[1] == (0, 48)


def test_no_damage_to_the_file_changes_a_result(tiny_dir, store, expected, caplog):
    run(tiny_dir, store, *REQUESTS)
    whole, rng = store.read_bytes(), random.Random(0)
    used = [at for at, byte in enumerate(whole) if byte]
    for trial in range(40):
        damaged = bytearray(whole[: rng.randrange(len(whole))] if trial % 8 == 0 else whole)
        for at in rng.sample(used, 3):
            damaged[at : at + 1] = rng.randbytes(1)
        for file in store.parent.iterdir():
            file.unlink()
        store.write_bytes(damaged)
        caplog.clear()

        assert run(tiny_dir, store, *REQUESTS)[0] == expected
        assert len(caplog.messages) <= 1


def test_a_read_only_store_is_still_read(tiny_dir, store, survives, monkeypatch):
    run(tiny_dir, store, *REQUESTS[:3])
    before = store.read_bytes()
    store.chmod(0o444)
    if os.access(store, os.W_OK):  # Root may write to anything.
        monkeypatch.setattr(os, "access", lambda *_: False)

    assert survives("read-only") == (12, 36)
    assert store.read_bytes() == before


def test_a_locked_store_is_still_read_and_is_written_once_it_is_free(
    tiny_dir, store, survives, load, monkeypatch
):
    monkeypatch.setattr(database, "_BUSY_SECONDS", 0.05)
    run(tiny_dir, store, *REQUESTS[:2])
    with closing(sqlite3.connect(store, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert survives("locked") == (24, 24)
        llm = load(tiny_dir, sample_store=store)
        llm.generate("a", SEEDED)
    llm.generate("b", SEEDED)

    assert count_rows(store) == 3


@not_on_windows("limit on the size of a file")
def test_a_full_disk(tiny_dir, tiny_llm, store):
    source = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
print([generate(seed) for seed in range(20)][-1])
"""
    child = run_python(CHILD + source, tiny_dir, store)

    last = tiny_llm.generate([5, 6, 7], replace(SEEDED, seed=19)).outputs[0].token_ids
    assert (child.returncode, child.stdout) == (0, f"{last}\n")
    assert child.stderr.count("sample store") == 1 == len(child.stderr.splitlines())
    assert 0 < count_rows(store) < 20


def test_processes_share_a_new_file_and_a_kill_loses_no_finished_sample(tiny_dir, store):
    source = """
for seed in [*range(int(sys.argv[3]), 60, 3), *range(60, 70)]:
    generate(seed)
import psutil
psutil.Process().kill()
"""
    with ThreadPoolExecutor(3) as pool:
        children = list(
            pool.map(lambda n: run_python(CHILD + source, tiny_dir, store, n), range(3))
        )

    killed = signal.SIGTERM if IS_WINDOWS else -signal.SIGKILL
    assert [(child.returncode, child.stderr) for child in children] == [(killed, "")] * 3
    requests = [([5, 6, 7], replace(SEEDED, seed=seed)) for seed in range(70)]
    assert run(tiny_dir, store, *requests) == (run(tiny_dir, None, *requests)[0], (0, 70 * 12))


@not_on_windows("limit on the size of a file")
def test_a_store_on_a_disk_that_is_full_already_is_read(tiny_dir, store):
    run(tiny_dir, store, *REQUESTS)
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
    child = run_python(
        f"{full}{CHILD}generate(0); print(llm.stats().replayed_tokens)", tiny_dir, store
    )
    assert child.stdout == "12\n", child.stderr


def replay_or_write(store, keys, size=1000):
    """One run. Gives the keys that it found."""
    found = []
    with closing(Database(store)) as file:
        for key in (b"%d" % number for number in keys):
            if file.read(key):
                found.append(int(key))
            else:
                file.write({key: with_logits(random.Random(key).randbytes(size))})
    return found


def test_the_oldest_samples_of_other_runs_go_first(store, monkeypatch, caplog):
    monkeypatch.setenv(LIMIT_VARIABLE, "100000")
    for start in range(0, 300, 20):
        replay_or_write(store, range(start, start + 20))
    with closing(Database(store)) as file:
        kept = [key for key in range(300) if file.read(b"%d" % key)]

    assert len(kept) > 50 and kept == list(range(300 - len(kept), 300))
    assert store.stat().st_size < 110_000 and not caplog.text


def test_a_run_that_does_not_fit_says_so_and_replays_what_does(store, monkeypatch, caplog):
    monkeypatch.setenv(LIMIT_VARIABLE, "100000")
    replay_or_write(store, range(150))
    assert caplog.text.count("does not fit") == 1
    rows = count_rows(store)
    assert rows > 50 and replay_or_write(store, range(150)) == list(range(rows))


def test_neither_logits_nor_a_lower_limit_push_samples_out(store, monkeypatch, caplog):
    monkeypatch.setenv(LIMIT_VARIABLE, "1000000")
    replay_or_write(store, range(200))
    replay_or_write(store, range(200, 300), size=40_000)
    monkeypatch.setenv(LIMIT_VARIABLE, "100000")
    replay_or_write(store, [300])

    assert "nothing is added" in caplog.text
    assert len(replay_or_write(store, range(200))) == 200


@not_on_windows("modes of files; the cache folder is the user's own")
def test_only_its_owner_can_read_the_store(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    with closing(Database(store := default_store_path())) as file:
        file.write({b"key": record_of(1)})
        assert not any(
            each.stat().st_mode & 0o077 for each in [store.parent, *store.parent.iterdir()]
        )
    store.chmod(0o644)
    replay_or_write(store, [0])
    assert store.stat().st_mode & 0o777 == 0o600


def test_a_shorter_record_never_replaces_a_longer_one(store):
    last = replace(record_of(1).steps[0], log_prob=float("-inf"), text="\0", thinking=1)
    ending = replace(last, is_final=True, finish_reason="stop", stop_reason="\n")
    ended = replace(record_of(5), ending=ending)
    with closing(Database(store)) as file:
        for record, kept in [(record_of(3),) * 2, (ended,) * 2, (record_of(5), ended)]:
            file.write({b"key": record})
            assert file.read(b"key") == kept


def test_bad_settings_are_refused_before_the_model_is_looked_for(store, monkeypatch):
    for path in (True, "", b"bytes", "a\0b"):
        with pytest.raises(RequestError, match="sample_store must be"):
            LLM("./absent", sample_store=path)
    monkeypatch.setenv(LIMIT_VARIABLE, "1GB")
    with pytest.raises(RequestError, match=LIMIT_VARIABLE):
        LLM("./absent", sample_store=store)


def test_the_default_store_is_in_the_users_cache_folder(tmp_path, monkeypatch):
    assert str(default_store_path().parent) == os.environ[CACHE_VARIABLE]
    monkeypatch.delenv(CACHE_VARIABLE)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    folder = {
        "linux": ".cache/scaffold_cpu",
        "darwin": "Library/Caches/scaffold_cpu",
        "win32": "AppData/Local/scaffold_cpu/Cache",
    }[sys.platform]
    assert default_store_path() == Path.home() / folder / "samples.sqlite"
    if sys.platform == "linux":
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        assert default_store_path() == tmp_path / "scaffold_cpu" / "samples.sqlite"
