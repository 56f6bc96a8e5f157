"""A seeded request gives the recorded bits, on each instruction set that this CPU has."""

import hashlib
import json

import pytest
from release.golden_bits import FOLDER, MODELS
from scaffold_cpu.engine.identity import ARITHMETIC_VERSION
from support.waiting import run_python


@pytest.mark.parametrize("isa", sorted(file.stem for file in FOLDER.glob("*.json")))
def test_tokens_and_logprobs_are_the_recorded_ones(isa):
    program = f"""
        import json, sys
        sys.path.insert(0, {str(FOLDER.parents[1])!r})
        from release.golden_bits import MODELS, bits_of
        print(json.dumps({{name: bits_of(name) for name in MODELS}}))
    """
    process = run_python(program, env={"SCAFFOLD_CPU_ISA": isa})
    if "SCAFFOLD_CPU_ISA" in process.stderr:
        pytest.skip(f"this CPU lacks {isa}")
    assert process.returncode == 0, process.stderr

    recorded = json.loads((FOLDER / f"{isa}.json").read_text())
    assert json.loads(process.stdout) == {name: [isa, recorded[name]] for name in MODELS}


def test_new_bits_need_a_new_version_of_the_arithmetic():
    """Or a sample store would replay the old ones."""
    digests = {
        2: {"portable": "e50171e8d89afee8", "avx2": "6b0c746925045e83", "neon": "5f4d8856362e74bd"}
    }[ARITHMETIC_VERSION]
    for name, digest in digests.items():
        bits = json.dumps(json.loads((FOLDER / f"{name}.json").read_text()), sort_keys=True)
        assert hashlib.sha256(bits.encode()).hexdigest()[:16] == digest
