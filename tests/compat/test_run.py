import json
import shutil

import pytest
from scaffold_cpu import SamplingParams

PROMPT = "The capital of France is"


@pytest.mark.parametrize("checkout", [True, False], ids=["checkout", "no checkout"])
def test_an_unedited_script_runs_on_the_real_model(run, miniature, model_dir, llm, checkout):
    process = run(
        *(["--trtllm", miniature] if checkout else []),
        *("--model", model_dir, "--max-tokens", 6, miniature / "examples/generate.py", PROMPT),
    )
    (expected,) = llm.generate(PROMPT, SamplingParams(max_tokens=6)).outputs
    assert json.loads(process.stdout) == {"text": expected.text, "token_ids": expected.token_ids}
    assert f"using the model {model_dir} instead of /models/reasoner-7b" in process.stderr
    assert "using max_tokens=6 instead of 4096" in process.stderr
    assert ("ignoring GPU options: kv_cache_config" in process.stderr) == checkout


@pytest.mark.parametrize("checkout", [True, False], ids=["checkout", "no checkout"])
def test_the_contrib_example_runs(run, miniature, contrib_example, model_dir, checkout):
    options = ["--trtllm", miniature] if checkout else []
    process = run(*options, "--model", model_dir, "--max-tokens", 6, contrib_example)
    assert process.stdout.strip() not in ("", "None")
    assert "using max_tokens=6 instead of 256" in process.stderr


def test_overrides_touch_only_the_named_model_and_larger_limits(run, script, tiny_dir):
    program = script("""
        from tensorrt_llm import LLM, SamplingParams
        llm = LLM("big/generator", revision="of-the-big-one")
        for limit in ({"max_tokens": 1}, {"max_tokens": None, "min_tokens": 50}, {}):
            result = llm.generate("a", SamplingParams(ignore_eos=True, **limit))
            print(len(result.outputs[0].token_ids))
        LLM("./reward-model")
    """)
    process = run("--model", f"big/generator={tiny_dir}", "--max-tokens", 3, program, status=1)
    assert process.stdout.split() == ["1", "3", "3"]
    assert "ModelLoadError" in process.stderr and "reward-model" in process.stderr


@pytest.mark.parametrize("target", [["tools/show.py"], ["-m", "tools.show"]], ids=["script", "-m"])
def test_a_program_sees_what_it_would_under_python(python, run, script, target):
    script(
        """
        import os, sys
        print(__name__, os.path.abspath(sys.path[0]), sys.argv[1:], sys.modules[__name__].__file__)
        sys.exit(3)
        """,
        "tools/show.py",
    )
    command = [*target, "--model", "x", "-m", "--m", "-h", "--", "--max-tokens"]
    assert run(*command, status=3).stdout == python(*command, status=3).stdout


def test_pytest_runs_a_contributors_tests_inside_their_edited_checkout(
    run, script, miniature, tiny_dir, tmp_path
):
    clone = shutil.copytree(miniature, tmp_path / "clone")
    contrib = "clone/tensorrt_llm/scaffolding/contrib/Mine"
    script("EDITED = True", f"{contrib}/__init__.py")
    script(
        """
        from tensorrt_llm.scaffolding import TRTLLMWorker
        from tensorrt_llm.scaffolding.contrib.Mine import EDITED

        def test_passes():
            assert EDITED and TRTLLMWorker.init_with_new_llm("7b").llm.generate("a").finished

        def test_fails():
            assert 1 + 1 == 3
        """,
        f"{contrib}/test_mine.py",
    )
    process = run("--trtllm", ".", "--model", tiny_dir, "-m", "pytest", "-q", status=1, cwd=clone)
    assert "1 failed, 1 passed" in process.stdout
    assert "assert (1 + 1) == 3" in process.stdout


def test_a_crash_shows_its_own_traceback_and_does_not_hang(run, script, miniature):
    program = script("""
        from tensorrt_llm.scaffolding import ScaffoldingLlm
        llm = ScaffoldingLlm(None, {})
        raise ValueError("mine")
    """)
    error = run("--trtllm", miniature, program, status=1).stderr
    assert f'Traceback (most recent call last):\n  File "{program}", line 4' in error
    assert "did not shut down" in error


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "give a SCRIPT"),
        (["absent.py"], 1, "no such script"),
        (["-m", "absent"], 1, "no such module"),
        (["--trtllm", ".", "a.py"], 1, "is not a TensorRT-LLM checkout"),
        (["--model", "a", "--model", "b", "a.py"], 1, "one replacement for every model"),
    ],
)
def test_mistakes_get_one_line(run, arguments, status, message):
    error = run(*arguments, status=status).stderr
    assert message in error and error.count("\n") == 1


def test_one_replacement_for_two_models_gets_a_warning(run, script, tiny_dir):
    program = script("""
        import sys
        from tensorrt_llm import LLM
        for name in sys.argv[1:]:
            LLM(name).shutdown()
    """)
    both = run("--model", tiny_dir, program, "big/writer", "big/prm").stderr
    assert "both big/writer and big/prm" in both and "--model OLD=NEW" in both
    apart = ("--model", tiny_dir, "--model", f"big/prm={tiny_dir}")
    assert "OLD=NEW" not in run(*apart, program, "big/writer", "big/prm", "big/writer").stderr


@pytest.mark.parametrize(
    ("taking", "line"),
    [
        ("from tensorrt_llm.scaffolding import Controller, fork", 1),
        ("from tensorrt_llm.scaffolding import *", 2),
        ("import tensorrt_llm.scaffolding as it; Controller, fork = it.Controller, it.fork", 1),
    ],
)
def test_a_name_that_upstream_lacks_is_pointed_out_once(run, script, taking, line):
    again = "import tensorrt_llm.scaffolding.controller as file; file.fork"
    program = script(f"{taking}\nprint(Controller, fork)\n{again}\n")

    said = run(program).stderr

    assert said.count("TensorRT-LLM has no") == 1
    assert f"{program}:{line}: UserWarning: TensorRT-LLM has no fork" in said
    assert "use ParallelProcess" in said
