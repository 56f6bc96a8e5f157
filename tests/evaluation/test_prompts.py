import pytest
from scaffold_cpu.evaluation.problems import Problem
from scaffold_cpu.evaluation.prompts import PromptFormat

SHOTS = [Problem("1+1?", "2", "Add.\n#### 2", line=1)]


def test_by_default_the_chat_template_carries_a_request_to_reason(llm):
    prompt = PromptFormat(None, [], raw=False).render("2+2?", llm.tokenizer)
    assert "<|im_start|>user\n2+2?\nReason step by step" in prompt
    assert prompt.endswith("<|im_start|>assistant\n")


def test_shots_are_turns_of_the_conversation(llm):
    prompt = PromptFormat("Q: {question}", SHOTS, raw=False).render("2+2?", llm.tokenizer)
    assert prompt.endswith(
        "user\nQ: 1+1?<|im_end|>\n<|im_start|>assistant\nAdd.\n#### 2<|im_end|>\n"
        "<|im_start|>user\nQ: 2+2?<|im_end|>\n<|im_start|>assistant\n"
    )


def test_raw_shots_end_where_the_next_question_would_begin():
    prompt_format = PromptFormat(None, SHOTS, raw=True)
    expected = "Question: 1+1?\nAnswer: Add.\n#### 2\n\nQuestion: 2+2?\nAnswer:"
    assert prompt_format.render("2+2?", None) == expected
    assert prompt_format.stop == ["\nQuestion:", "\n\n"]


def test_braces_and_backslashes_stay_text():
    prompt_format = PromptFormat(r"{problem}\nIf a \neq {b}, \boxed{}", [], raw=True)
    question = r"{question} {0} \1 \n"
    assert prompt_format.render(question, None) == question + "\nIf a \\neq {b}, \\boxed{}"


def test_a_template_without_the_question_is_refused():
    with pytest.raises(ValueError, match="must contain {question}"):
        PromptFormat("Solve {q}", [], raw=False)
