import re

import pytest
from scaffold_cpu.engine.options import EngineOptions
from scaffold_cpu.evaluation.problems import Problem, read_problems
from scaffold_cpu.evaluation.prompts import PromptFormat
from scaffold_cpu.scaffolding.methods.setup import Setup

SHOTS = [Problem("1+1?", "2", "Add.\n#### 2", line=1)]


def asked(question):
    return Problem(question, "", "", 0)


@pytest.fixture
def chat_prompt_of(llm, model_dir):
    def render(prompt_format, **options):
        setup = Setup.of(
            model_dir, EngineOptions(model_dir), sampling_params={}, strategy=None, **options
        )
        return setup.prompt(llm.tokenizer, prompt_format.render(asked("2+2?")))

    return render


def test_by_default_the_chat_template_carries_a_request_to_reason(chat_prompt_of):
    prompt = chat_prompt_of(PromptFormat(None, [], raw=False))
    assert "<|im_start|>user\n2+2?\nReason step by step" in prompt
    assert prompt.endswith("<|im_start|>assistant\n")


def test_shots_are_turns_of_the_conversation(chat_prompt_of):
    prompt = chat_prompt_of(PromptFormat("Q: {question}", SHOTS, raw=False))
    assert prompt.endswith(
        "user\nQ: 1+1?<|im_end|>\n<|im_start|>assistant\nAdd.\n#### 2<|im_end|>\n"
        "<|im_start|>user\nQ: 2+2?<|im_end|>\n<|im_start|>assistant\n"
    )


def test_raw_shots_end_where_the_next_question_would_begin():
    prompt_format = PromptFormat(None, SHOTS, raw=True)
    expected = "Question: 1+1?\nAnswer: Add.\n#### 2\n\nQuestion: 2+2?\nAnswer:"
    assert prompt_format.render(asked("2+2?")) == expected
    assert prompt_format.stop == ["\nQuestion:", "\n\n"]


def test_braces_and_backslashes_stay_text():
    prompt_format = PromptFormat(r"{problem}\nIf a \neq {b}, \boxed{}", [], raw=True)
    question = r"{question} {0} \1 \n"
    assert prompt_format.render(asked(question)) == question + "\nIf a \\neq {b}, \\boxed{}"


def test_a_template_without_the_question_is_refused():
    with pytest.raises(ValueError, match="must contain {question}"):
        PromptFormat("Solve \\boxed{it}", [], raw=False)
    with pytest.raises(ValueError, match="must contain {question}"):
        read_problems([{"question": "Q", "answer": 1}], template="Solve {q}")


def prompt_for(template, **row):
    (problem,) = read_problems([row], template=template)
    return PromptFormat(template, [], raw=True).render(problem)


def test_the_template_takes_any_column_and_shows_each_once(caplog):
    row = {"Body": "Six {jars}.", "Question": "How many?", "Hint text": "Count.", "Answer": 6}
    template = r"{question} ({hint text})\n{Body}"
    assert prompt_for(template, **row) == "How many? (Count.)\nSix {jars}."
    assert prompt_for("{first}/{second}", first="a", second=2, label="no") == "a/2"
    choices = {"question": "Which?", "choices": ["neon", "iron"], "answer": "B"}
    assert prompt_for("{choices}|{question}", **choices) == "A. neon\nB. iron|Which?"
    assert not caplog.text


def test_a_template_never_shows_the_reference(caplog):
    prompt = prompt_for(r"{question} \boxed{hint} #### {answer}", question="Q", answer=7, hint="")
    assert prompt == r"Q \boxed{hint} #### {answer}"
    assert "{answer} stays as it is, since that column holds the reference" in caplog.text


def test_a_mistyped_column_and_one_that_is_left_out_are_named(caplog):
    row = {"question": "Q", "context": "Story", "note": "N", "answer": 7}
    (problem,) = read_problems([row], template="{contxt} {note}")
    assert "{contxt} stays as it is" in caplog.text
    assert problem.layout.not_shown == ("context", "question")


def test_a_system_message_reaches_the_chat_template(chat_prompt_of):
    prompt = chat_prompt_of(PromptFormat("{question}", [], raw=False), system="Be brief.")
    assert prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n2+2?")


@pytest.mark.parametrize(
    ("line", "ends"),
    [("#### 72", True), ("so #### Paris", True), ("#### 1 Count the rows", False), ("####", False)],
)
def test_a_sample_ends_at_an_answer_line_and_not_at_a_heading(line, ends):
    assert bool(re.search(PromptFormat(None, SHOTS, raw=False).stop_line, line)) == ends
