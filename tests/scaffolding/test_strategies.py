import pytest
from scaffold_cpu import Tokenizer
from scaffold_cpu.scaffolding import CpuWorker, ScaffoldingLlm, Strategy, chat_prompt
from scaffold_cpu.scaffolding.methods.strategy import STRATEGY_NAMES
from support.checkpoints import write_checkpoint
from support.vocabularies import BOS, byte_level

FACTORIES = """
from scaffold_cpu.scaffolding import Controller

class Tagged(Controller):
    def process(self, tasks):
        tasks[0].worker_tag, tasks[0].max_tokens = "my own tag", 1
        yield tasks

def plain(worker):
    return Tagged()

def with_workers(worker, *, samples):
    return Tagged(), {"my own tag": worker}

def forgetful(worker):
    pass
"""


@pytest.fixture
def factories(tmp_path):
    file = tmp_path / "my_methods.py"
    file.write_text(FACTORIES)
    return file


def solve(strategy, llm, prompt="a"):
    with ScaffoldingLlm(*strategy.build(CpuWorker(llm))) as runtime:
        return runtime.generate(prompt)


@pytest.mark.parametrize("name", STRATEGY_NAMES)
def test_each_strategy_repeats_from_text_or_ids_and_accounts_for_every_token(llm, name):
    samples = None if name == "greedy" else 2
    strategy = Strategy(name, sampling_params={"max_tokens": 10, "seed": 0}, samples=samples)
    prompt = chat_prompt(llm.tokenizer, [{"role": "user", "content": "What is 2 + 3?"}])

    before = llm.stats()
    first = solve(strategy, llm, prompt)
    after = llm.stats()

    assert first.outputs[0].text.strip()
    assert first.generated_tokens == after.generated_tokens - before.generated_tokens
    assert (after.running, after.kv_pages_in_use) == (0, 0)
    assert solve(strategy, llm, llm.tokenizer.encode(prompt)).outputs == first.outputs


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("greedy", {"samples": 4}, "greedy cannot use samples"),
        ("greedy", {"sampling_params": {"top_p": 0.5}}, "cannot use top_p"),
        ("vote", {"sampling_params": {"tpo_p": 0.5}}, "tpo_p"),
        ("vote", {"samples": 0}, "samples must be"),
        ("votes", {}, "unknown strategy 'votes': use greedy, vote"),
        ("no_such_module_here:make", {}, "No module named"),
        ("{file}:missing", {}, "has no function missing"),
        ("{file}:plain", {"samples": 2}, "cannot use samples"),
        ("{file}:plain", {"sampling_params": {"top_k": 1}}, "cannot use top_k"),
        ("{file}:with_workers", {}, "samples"),
    ],
)
def test_a_mistake_is_found_before_any_model_is_loaded(factories, name, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        Strategy(name.format(file=factories), **options)


def test_a_factory_gives_a_controller_with_or_without_workers(factories, tiny_llm, monkeypatch):
    monkeypatch.syspath_prepend(factories.parent)

    assert solve(Strategy("my_methods:plain", same_answer=max), tiny_llm).generated_tokens == 1
    assert solve(Strategy(f"{factories}:with_workers", samples=2), tiny_llm).generated_tokens == 1
    with pytest.raises(ValueError, match="not a Controller"):
        solve(Strategy("my_methods:forgetful"), tiny_llm)


def test_answer_hooks_reach_a_vote(tiny_llm):
    strategy = Strategy(
        "early-vote",
        sampling_params={"max_tokens": 6, "ignore_eos": True, "seed": 0},
        extract_answer=lambda text: "same",
    )

    assert solve(strategy, tiny_llm).metadata["votes"] == [("same", 8)]


@pytest.mark.parametrize("template", [None, "{{ messages[0].content }}"])
def test_a_chat_prompt_has_just_the_bos_that_its_template_writes(tmp_path, template):
    tokenizer = Tokenizer(write_checkpoint(tmp_path, tokenizer=byte_level(add_bos=True)))
    messages = [{"role": "user", "content": "Hi"}]
    expected = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, chat_template=template
    )

    prompt = chat_prompt(tokenizer, messages, chat_template=template)

    assert isinstance(prompt, str) == (template is None) == (expected[0] == BOS)
    assert (tokenizer.encode(prompt) if isinstance(prompt, str) else prompt) == expected
