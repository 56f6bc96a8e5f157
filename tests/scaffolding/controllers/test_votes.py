import random

import pytest
from scaffold_cpu import GuidedDecodingParams
from scaffold_cpu.scaffolding import (
    BestOfNController,
    CpuWorker,
    DeepConfController,
    EarlyVoteController,
    MajorityVoteController,
    NativeGenerationController,
)
from scaffolding.scripted import ScriptedScorer, ScriptedWorker, answer

SAMPLE = NativeGenerationController()
SLOW = "let me think. " * 10


def vote(replies, controller_cls=MajorityVoteController, **options):
    worker = ScriptedWorker(replies)
    return answer(controller_cls(SAMPLE, len(replies), **options), worker), worker


class Recording(MajorityVoteController):
    def majority_vote(self, candidates_tasks):
        texts = [tasks[0].output_str for tasks in candidates_tasks]
        candidates_tasks[0][0].customized_result_fields["texts"] = texts
        return 0, "first"


def test_the_first_sample_with_the_commonest_answer_wins_whole():
    result, _ = vote(["It is 5", "I get -2.", r"\boxed{-2} in 5 steps", "no idea"])

    assert result.outputs[0].text == "I get -2."
    assert result.outputs[0].token_ids == list(map(ord, "I get -2."))
    assert result.metadata["answer"] == "-2"
    assert result.metadata["votes"] == [("-2", 2), ("5", 1), ("no idea", 1)]


def test_the_earliest_answer_wins_a_tie():
    assert vote(["Rome", "Paris", "paris.", "ROME"])[0].outputs[0].text == "Rome"


def test_empty_samples_do_not_vote():
    assert vote(["", " ", "", "7"])[0].metadata["votes"] == [("7", 1)]
    assert vote(["", ""])[0].metadata["answer"] is None


def test_extraction_and_equivalence_can_be_replaced_and_are_not_copied():
    class Judge:
        def __deepcopy__(self, memo):
            raise AssertionError("hooks are shared")

        def same(self, left, right):
            return left.lower() == right.lower()

    result, _ = vote(["b 1", "A 1", "a 2"], extract_answer=lambda t: t[0], same_answer=Judge().same)

    assert result.metadata["votes"] == [("A", 2), ("b", 1)]


def test_an_inner_controller_is_cloned_by_its_own_method():
    class Singleton(NativeGenerationController):
        def __deepcopy__(self, memo):
            raise AssertionError("clone was bypassed")

        def clone(self):
            return self

    result = answer(MajorityVoteController(Singleton(), 2), ScriptedWorker(["1", "1"]))

    assert result.metadata["votes"] == [("1", 2)]


@pytest.mark.parametrize("count", [0, -1, 2.5])
def test_a_bad_sample_count_is_refused(count):
    with pytest.raises(ValueError, match="default_sample_num"):
        MajorityVoteController(SAMPLE, count)


@pytest.mark.parametrize("place", ["controller", "custom_sampling_params", "worker"])
def test_a_seeded_vote_has_different_samples_and_repeats_exactly(tiny_llm, place):
    def samples(seed):
        seeded = {"seed": seed}
        own = {"controller": seeded, "custom_sampling_params": {place: seeded}}.get(place, {})
        sampler = NativeGenerationController({"temperature": 1, "max_tokens": 12, **own})
        defaults = {"ignore_eos": True, **(seeded if place == "worker" else {})}
        worker = CpuWorker(tiny_llm, sampling_params=defaults)
        return answer(Recording(sampler, 8), worker).metadata["texts"]

    first = samples(0)

    assert samples(0) == first
    assert len({*first, *samples(1)}) == 16


def test_nested_votes_never_share_a_seed():
    worker = ScriptedWorker(lambda task: "1")
    inner = MajorityVoteController(NativeGenerationController({"seed": 1}), 3)
    answer(MajorityVoteController(inner, 3), worker)

    assert len({task.seed for task in worker.seen}) == 9


def test_an_early_vote_cancels_samples_that_cannot_matter():
    result, worker = vote([SLOW + "9", "4", "4", SLOW + "9", "4"], EarlyVoteController)

    assert result.metadata["votes"] == [("4", 3)]
    assert (result.metadata["counted"], result.metadata["samples"]) == (3, 5)
    assert worker.cancelled == [SLOW + "9"] * 2
    assert 3 < result.generated_tokens < len(SLOW)


def test_an_early_vote_waits_while_a_tie_is_possible():
    result, worker = vote([SLOW + "9", "4", "4", SLOW + "9"], EarlyVoteController)

    assert result.metadata["answer"] == "9"
    assert worker.cancelled == []


def test_an_early_vote_always_agrees_with_the_full_vote():
    chance, cancelled = random.Random(0), 0
    for _ in range(60):
        replies = [
            " " * chance.randrange(60) + chance.choice(["1", "1", "1", "2", "3", ""])
            for _ in range(chance.randrange(1, 9))
        ]
        early, worker = vote(replies, EarlyVoteController)
        cancelled += len(worker.cancelled)

        assert early.metadata["answer"] == vote(replies)[0].metadata["answer"], replies
    assert cancelled


def test_deepconf_lets_a_confident_minority_win():
    result, _ = vote(["?????? 1", "?????? 1", "surely 2"], DeepConfController, warmup=3, keep=1)

    assert result.metadata["answer"] == "2"
    assert [answer for answer, _ in result.metadata["votes"]] == ["2", "1"]


def test_deepconf_stops_after_a_warm_up_that_agrees():
    result, worker = vote(["so 3", "so 3", "so 4", "so 4"], DeepConfController)

    assert result.metadata["answer"] == "3"
    assert len(worker.seen) == 2


def test_deepconf_drops_samples_that_lose_confidence_even_in_their_last_tokens():
    lost_early, lost_late = "?" * 8 + SLOW + "1", "." * 17 + "????1"
    replies = ["?. so 1", "?. so 2", lost_early, lost_late, SLOW + "2"]
    result, worker = vote(replies, DeepConfController, warmup=2, window=4, keep=1)

    assert worker.cancelled == [lost_early]
    assert result.metadata["answer"] == "2"
    (_, for_two), (_, for_one) = result.metadata["votes"]
    assert for_one == pytest.approx((0.7 + 3 * 4.505) / 4)
    assert for_two == pytest.approx(for_one + 4.505)


def test_deepconfs_two_rounds_have_different_seeds():
    worker = ScriptedWorker(["1", "2", "3", "4"])
    answer(DeepConfController(NativeGenerationController({"seed": 5}), 4), worker)

    assert len({task.seed for task in worker.seen}) == 4


@pytest.mark.parametrize("controller_cls", [EarlyVoteController, DeepConfController])
def test_a_stepped_vote_refuses_a_sampler_that_would_give_only_first_steps(controller_cls):
    controller = controller_cls(MajorityVoteController(SAMPLE, 2), 2)

    with pytest.raises(ValueError, match="MajorityVoteController cannot be stepped"):
        answer(controller, ScriptedWorker(lambda task: SLOW + "7"))


def boxed(*answers):
    return [f"\\boxed{{{each}}}" for each in answers]


@pytest.mark.parametrize(
    ("replies", "votes"),
    [
        (boxed("7", "7", "0.75", r"\frac{3}{4}", r"\frac34"), [("0.75", 3), ("7", 2)]),
        (boxed("7", r"2\sqrt{2}", r"\sqrt{8}"), [(r"2\sqrt{2}", 2), ("7", 1)]),
        (boxed("49", *["x^2 + y^2 = 49"] * 2), [("x^2+y^2=49", 2), ("49", 1)]),
        (boxed("x^2-y^2=4", "x^2+y^2=4", "y^2+x^2=4"), [("x^2+y^2=4", 2), ("x^2-y^2=4", 1)]),
        (boxed("x = 3", "y = 3", "y=3"), [("y=3", 2), ("x=3", 1)]),
        (boxed("x = 8", "8"), [("8", 2)]),
        (boxed("listen", "silent", r"\text{Silent}"), [("silent", 2), ("listen", 1)]),
        (
            ['{"a": 0, "b": 2}', '{"a": 1, "b": 2}', '{"b":2,"a":1}'],
            [('{"a": 1, "b": 2}', 2), ('{"a": 0, "b": 2}', 1)],
        ),
        (["Step 3: The capital is Paris.", "Paris is the capital.", "paris"], [("Paris", 3)]),
    ],
)
def test_equal_answers_vote_together_and_no_others(replies, votes):
    assert vote(replies)[0].metadata["votes"] == votes


def test_a_spelling_is_compared_once_however_many_samples_have_it():
    compared = []
    vote(["1", "2"] * 20, same_answer=lambda a, b: compared.append((a, b)) or a == b)

    assert compared == [("1", "2")]


@pytest.mark.parametrize("controller_cls", [MajorityVoteController, EarlyVoteController])
def test_only_replies_vote(controller_cls):
    seen, cut = set(), "<think>It is 2"
    replies = [cut, cut, r"<think>Perhaps \boxed{2}.</think>19"]
    result, _ = vote(replies, controller_cls, extract_answer=lambda text: seen.add(text) or text)

    assert seen == {"19"}
    assert (result.metadata["votes"], result.metadata["cut_off_thinking"]) == ([("19", 1)], 2)


def test_a_finished_sample_is_the_output_even_if_it_abstains():
    result, _ = vote(["<think>It is", "<think>Hm.</think>Pass"], extract_answer=lambda text: None)

    assert result.outputs[0].text.endswith("Pass")
    assert "cut_off_thinking" not in vote(["1"])[0].metadata


def test_a_vote_in_which_all_thinking_is_cut_off_says_so():
    with pytest.warns(UserWarning, match="max_thinking_tokens, or raise max_tokens") as caught:
        result, _ = vote(["<think>It is 2", "<think>It is 3"])

    assert len(caught) == 1
    assert (result.metadata["answer"], result.metadata["cut_off_thinking"]) == (None, 2)


def test_guided_samples_that_are_cut_off_abstain():
    class Limited(ScriptedWorker):
        async def run_task(self, task):
            status = await super().run_task(task)
            task.finish_reason = "stop" if task.output_str.endswith("}") else "length"
            return status

    sampler = NativeGenerationController(
        {"guided_decoding": GuidedDecodingParams(json_object=True)}
    )
    replies = ['{"a": 1, "b', '{"a": 1, "c', '{"a": 2}']

    result = answer(MajorityVoteController(sampler, 3), Limited(replies))

    assert result.outputs[0].text == '{"a": 2}'


@pytest.mark.parametrize("nothing", ["", " \n", "<think>hmm</think>", "<think>hmm"])
def test_the_best_of_n_has_a_reply_whatever_the_scores(nothing):
    best = BestOfNController(SAMPLE, ScriptedScorer(lambda text: text != "7"), 2)

    assert answer(best, ScriptedWorker([nothing, "7"])).outputs[0].text == "7"


EGGS = "A box holds 12 eggs. How many eggs are in 7 boxes?"


@pytest.mark.parametrize(
    ("question", "reply", "expected"),
    [
        (EGGS, "There are 84 eggs in 7 boxes.", "84"),
        (EGGS, "So 84 eggs fill the 7 boxes of 12.", "84"),
        ("What do seven $1,200 desks cost?", "It costs $8,400 for 7 desks at $1200.", "8400"),
        (EGGS, "There are 84 eggs. That is for 7 boxes.", "7"),
        (EGGS, r"There are 84 eggs in \boxed{7} boxes.", "7"),
        ("Ann has 3 cats and 12 fish. A third of 36?", "It is 2 * 6 = 12.", "12"),
        ("Which is more, 12 or 7?", "Of 7 and 12, take 12.", "12"),
    ],
)
def test_a_closing_number_that_only_repeats_the_question_does_not_win(question, reply, expected):
    result = answer(MajorityVoteController(SAMPLE), ScriptedWorker([reply]), question)

    assert result.metadata["answer"] == expected
