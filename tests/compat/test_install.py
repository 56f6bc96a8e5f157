import json
import shutil

import pytest
from support.waiting import run_python


def test_nothing_is_patched_until_the_user_asks(python, script):
    program = script("""
        import importlib.util, sys
        from scaffold_cpu import Looper, compat, scaffolding

        before = dict(vars(Looper))
        assert importlib.util.find_spec("tensorrt_llm") is None
        assert not hasattr(scaffolding.GenerationTask, "result")
        compat.install()
        import tensorrt_llm.scaffolding
        assert hasattr(scaffolding.GenerationTask, "result")
        assert dict(vars(Looper)) == before and "torch" not in sys.modules
    """)
    python(program)


def test_without_a_checkout_the_scaffolding_is_ours(run, script, tiny_dir):
    program = script("""
        import tensorrt_llm
        from scaffold_cpu import scaffolding as ours
        from tensorrt_llm.scaffolding import *
        from tensorrt_llm.scaffolding.controller import ParallelProcess

        assert TRTLLMWorker is ours.CpuWorker and ParallelProcess is ours.ParallelProcess
        llm, tokenizer = tensorrt_llm.LLM("7b"), object()
        for worker in (TRTLLMWorker(llm, tokenizer), TRTLLMWorker(llm=llm, tokenizer=tokenizer)):
            assert worker.llm is llm and worker.tokenizer is tokenizer
        import tensorrt_llm.scaffolding.contrib.Dynasor
    """)
    error = run("--model", tiny_dir, program, status=1).stderr
    assert "scaffolding.contrib exists only in TensorRT-LLM: name a checkout" in error


def test_installing_again_is_harmless_but_cannot_switch_checkout(python, script, miniature):
    program = script(f"""
        from scaffold_cpu.compat import install
        install({str(miniature)!r})
        import tensorrt_llm.scaffolding
        install({str(miniature / "tensorrt_llm")!r})
        print(tensorrt_llm.scaffolding.__file__)
        install()
    """)
    process = python(program, status=1)
    assert process.stdout.startswith(str(miniature))
    assert "already comes from" in process.stderr


def test_an_imported_tensorrt_llm_is_never_replaced(python, script):
    script("", "tensorrt_llm.py")
    program = script("import tensorrt_llm, scaffold_cpu.compat as compat; compat.install()")
    assert "already imported" in python(program, status=1).stderr


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("import tensorrt_llm.scaffolding.contrib.reward", 'pip install ".[compat]"'),
        ("import tensorrt_llm.bindings", "scaffold_cpu has no stand-in for it"),
        ("from tensorrt_llm.llmapi import MpiSession", "stand-in from scaffold_cpu.compat"),
    ],
)
def test_a_failed_import_says_why(python, script, miniature, statement, message):
    program = script(f"""
        import sys
        from scaffold_cpu.compat import install

        class WithoutTorch:
            def find_spec(self, name, path, target=None):
                if name == "torch":
                    raise ModuleNotFoundError("No module named 'torch'", name=name)

        sys.meta_path.insert(0, WithoutTorch())
        install({str(miniature)!r})
        {statement}
    """)
    assert message in python(program, status=1).stderr.splitlines()[-1]


@pytest.mark.parametrize("worker", ["TRTLLMWorker", "CpuWorker"])
def test_a_controller_that_uses_task_result_works_with_a_warning(
    run, script, miniature, tiny_dir, worker
):
    program = script(f"""
        from scaffold_cpu.scaffolding import CpuWorker
        from tensorrt_llm.scaffolding import *
        from tensorrt_llm.scaffolding.contrib.longest import LongestController

        worker = {worker}.init_with_new_llm("7b")
        tag = NativeGenerationController.WorkerTag.GENERATION
        llm = ScaffoldingLlm(LongestController(), {{tag: worker}})
        print(len(llm.generate("a").outputs[0].token_ids))
        llm.shutdown()
    """)
    process = run("--trtllm", miniature, "--model", tiny_dir, program)
    assert process.stdout == "5\n"
    assert "longest.py:11: UserWarning: task.result was removed" in process.stderr


@pytest.mark.heavy
def test_a_reward_controller_gets_torch_logits_and_the_replacements_tokenizer(
    run, script, miniature, model_dir
):
    program = script("""
        from scaffold_cpu.scaffolding import CpuWorker
        from tensorrt_llm.scaffolding import *
        from tensorrt_llm.scaffolding.contrib.reward import LikelihoodController

        controller = LikelihoodController("/models/reasoner-7b")
        upstream = TRTLLMWorker.init_with_new_llm("/models/reasoner-7b", controller.tokenizer)
        tag = NativeGenerationController.WorkerTag.GENERATION
        for worker in (upstream, CpuWorker(upstream.llm), CpuWorker("/models/reasoner-7b")):
            llm = ScaffoldingLlm(controller, {tag: worker})
            for text in ("The capital of France is Paris.", "Paris of is The France capital."):
                print(llm.generate(text).outputs[0].text)
            llm.shutdown()
    """)
    process = run("--trtllm", miniature, "--model", model_dir, program)
    losses = list(map(float, process.stdout.split()))
    assert losses == losses[:2] * 3
    assert losses[0] < losses[1]


def test_upstreams_other_sampling_fields_are_taken_only_at_their_defaults():
    process = run_python("""
        from scaffold_cpu.compat import install
        install()
        from tensorrt_llm import SamplingParams
        SamplingParams(n=2, best_of=2, add_special_tokens=True, detokenize=True)
        SamplingParams(bad=["word"])
    """)
    assert "RequestError: bad=['word'] is not supported" in process.stderr


def test_installing_changes_none_of_our_classes():
    process = run_python("""
        import inspect, scaffold_cpu, scaffold_cpu.scaffolding as scaffolding
        from scaffold_cpu.compat import install

        def members():
            things = [*vars(scaffold_cpu).values(), *vars(scaffolding).values()]
            return [dict(vars(thing)) for thing in things if inspect.isclass(thing)]

        task = scaffolding.GenerationTask(output_str="text")
        assert not hasattr(task, "result")
        task.result = "mine"
        assert task.result == "mine"
        before = members()
        install(model="another/model", max_tokens=3)
        assert members() == before
        assert task.result.outputs[0].text == "text"
    """)

    assert process.returncode == 0, process.stderr
    assert "<string>:16: UserWarning: task.result" in process.stderr


def test_what_upstreams_agents_import_works_without_a_checkout(run, script, tiny_dir, tmp_path):
    program = script("""
        import asyncio, copy
        from tensorrt_llm import __version__
        from tensorrt_llm.scaffolding import MCPWorker, TRTLLMWorker, TRTOpenaiWorker
        from tensorrt_llm.scaffolding.execution_scope import ExecutionScope
        from tensorrt_llm.scaffolding.math_utils import get_majority_result
        from tensorrt_llm.scaffolding.task import MCPCallTask, RoleMessage, ToolDescription
        from tensorrt_llm.scaffolding.task_collection import QueryCollector, drop_kv_cache_scope
        from tensorrt_llm.scaffolding.utils import system_prompt

        assert __version__.startswith("1.")
        assert ExecutionScope("r").with_branch_path([1, 2]).branch_path_list == [1, 2]
        assert get_majority_result(["x", "a", "b", "B", "x"], str.lower, "ab".count) == (2, "b")
        assert get_majority_result(["x"], str.lower, str.isdigit) == (None, None)
        template = system_prompt("It is {day}.", name="mine")
        text = copy.deepcopy(template.format(day="Monday"))
        assert (text, text.system_prompt_id) == ("It is Monday.", template.system_prompt_id)
        QueryCollector().after_yield([MCPCallTask(args='{"query": "q"}', result_str="found")])
        QueryCollector.get_global_info()
        with TRTLLMWorker("7b") as worker:
            asyncio.run(worker.send_kv_cache_truncate_tokens([[1, 2]], [1]))
    """)
    run("--model", tiny_dir, program)
    assert json.loads((tmp_path / "query_result.json").read_text()) == {"q": "found"}


def test_the_version_is_the_checkouts(run, script, miniature, tmp_path):
    clone = shutil.copytree(miniature, tmp_path / "clone")
    script('__version__ = "1.3.0rc2"', "clone/tensorrt_llm/version.py")
    program = script("import tensorrt_llm; print(tensorrt_llm.__version__)")
    assert run("--trtllm", clone, program).stdout == "1.3.0rc2\n"
