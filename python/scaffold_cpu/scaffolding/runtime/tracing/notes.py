"""What controllers say about their work: in notes, by marking samples, or by leaving scores."""

import numbers
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager, suppress
from typing import Any

from scaffold_cpu.records import plain

from ...tasks.task import Task, split_output
from .recorder import Ballot, SampleMark, current_branch
from .snapshots import count_of, ids_of, text_of


def note(
    text: str = "",
    *,
    task: Task | None = None,
    score: float | None = None,
    pruned: bool = False,
    **data: Any,
) -> None:
    """Add a remark, and any `data`, to the trace of the running request. Outside one, do nothing.

    With a `task`, it is about the text which that task holds now: `score` gives the text a
    score, and `pruned` marks it as given up. A copy of a task will do, as will one that has the
    same whole text, prompt and output together.
    """
    if not isinstance(text, str):
        raise TypeError(f"a note's text must be a str, not {type(text).__name__}")
    if task is None and (pruned or score is not None):
        raise ValueError("a note's score and pruned are about a task: give task= too")
    if isinstance(task, list | tuple):
        raise TypeError("a note is about one task, not a list of them")
    if score is not None and not hasattr(score, "__float__"):
        raise TypeError(f"a note's score must be a number, not {type(score).__name__}")
    if (current := current_branch.get()) is None:
        return
    recorder, branch = current
    spans = [] if task is None else recorder.spans_of(task)
    for span in spans:
        span.score = span.score if score is None else float(score)
        span.pruned = span.pruned or bool(pruned)
    if not spans:
        # No task wrote this text, so the note itself keeps the marks.
        data |= ({} if score is None else {"score": score}) | ({"pruned": True} if pruned else {})
    if text or data:
        recorder.notes.append(
            {
                "time": recorder.now(),
                "branch": branch.id,
                "task": spans[0].id if spans else None,
                "text": text,
                "data": plain(data),
            }
        )


def mark_samples(
    controller: object,
    task: Task,
    winner: Task,
    samples: Sequence[Task] | None = None,
    ballots: Sequence[Ballot | None] = (),
    scores: Sequence[float] = (),
) -> None:
    """Say that `task` has the output of `winner`, which was chosen among `samples`.

    Each of those comes from the branch of its number. Without them, the winner is the only one.
    """
    if (current := current_branch.get()) is None:
        return
    recorder, branch = current
    marks = []
    for number, sample in enumerate(samples or [winner]):
        path = (*branch.path, number) if samples else branch.path
        # Equal texts match each other's spans, so those of the sample's own branch come first.
        spans = recorder.spans_of(sample)
        own = (span for span in spans if recorder.branches[span.branch].path[: len(path)] == path)
        span, ballot = next(own, spans[0] if spans else None), ballots[number] if ballots else None
        if span is not None:
            span.ballot = ballot or span.ballot
            if sample is winner:
                recorder.remember(task, span)
        ids = ids_of(sample, "output_tokens")
        is_cancelled = getattr(sample, "cancel_flag", False)
        marks.append(
            SampleMark(
                span=span,
                branch=path,
                split=split_output(sample),
                finish_reason=text_of(sample, "finish_reason")
                or ("cancelled" if is_cancelled else None),
                tokens=len(ids) if ids is not None else count_of(sample, "usage_completion_tokens"),
                ballot=ballot,
                score=scores[number] if scores else span.score if span else None,
                is_winner=sample is winner,
            )
        )
    # A controller that wraps this one, or a subclass's own `process`, may go on to sample more.
    if controller is recorder.controller and branch.parent is None and branch.depth == 1:
        # If its `generate` runs `process` again, neither set of marks is the whole story.
        recorder.samples = marks if recorder.samples is None else []


@contextmanager
def running(controller: object) -> Iterator[None]:
    """Around each `process`. A branch is known by the outermost controller that runs in it."""
    if (current := current_branch.get()) is None:
        yield
        return
    _, branch = current
    branch.controller = branch.controller or type(controller).__name__
    branch.depth += 1
    try:
        yield
    finally:
        branch.depth -= 1


def note_scores(controller: object, tasks: object) -> None:
    """If the controller is a scorer, record what it has just made of `tasks`."""
    scores: Any = getattr(controller, "scores", None)
    if not isinstance(tasks, list | tuple) or not isinstance(scores, Sized):
        return
    with suppress(TypeError):
        if len(scores) == len(tasks) and not isinstance(scores, dict):
            for task, score in zip(tasks, plain(scores), strict=False):
                if isinstance(score, numbers.Real):
                    note(task=task, score=float(score))
