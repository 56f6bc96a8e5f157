"""`Trace`: what a request did, written out as plain data and text when somebody asks."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from scaffold_cpu.records import plain
from scaffold_cpu.text import split_thinking

from .prefixes import PrefixTree
from .recorder import Recorder, SampleMark, Span, TaskSpan
from .snapshots import Ids, chat_text

FORMAT_VERSION = 1
# A character has at most this many bytes, and so is spread over at most this many tokens.
_CHARACTER_TOKENS = 4
# How far ahead a token's text is looked for: a tokenizer may drop the space before it.
_SLACK = 2


class Trace:
    """A request's tree of branches and tasks. Until the request ends, it is the tree so far."""

    def __init__(self, source: Recorder | dict[str, Any]) -> None:
        self._source = source

    @classmethod
    def empty(cls) -> "Trace":
        return cls({"version": FORMAT_VERSION, "branches": [], "tasks": [], "notes": []})

    def to_dict(self) -> dict[str, Any]:
        """Plain data, which `json.dumps` takes. Fields that have nothing to say are left out."""
        source = self._source
        if isinstance(source, Recorder):
            if source.request.end is None:
                return copy.deepcopy(_written(source))
            # Dropping the recorder frees its tokenizers.
            source = self._source = _written(source)
        return copy.deepcopy(source)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.to_dict(),)

    def __repr__(self) -> str:
        source = self._source
        parts = vars(source) if isinstance(source, Recorder) else source
        return f"<Trace of {len(parts['branches'])} branches and {len(parts['tasks'])} tasks>"


def samples_in(trace: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those of a trace's plain form, each with its text. Releases before 0.2 kept none."""
    return [
        each if "text" in each else each | {"text": trace["tasks"][each["task"]].get("output", "")}
        for each in trace.get("samples", ())
    ]


def prompt_in(trace: Mapping[str, Any], task_id: int) -> str:
    """The whole prompt of a task, which keeps only what no earlier task's text begins with."""
    task = trace["tasks"][task_id]
    if (base := task.get("base")) is None:
        return str(task.get("prompt", ""))
    earlier = prompt_in(trace, base) + trace["tasks"][base].get("output", "")
    return str(earlier[: task.get("shared", 0)] + task.get("prompt", ""))


def total_in(trace: Mapping[str, Any], count: str, worker: str | None = None) -> int:
    """The sum of one of the tasks' counts of tokens, or of those that went to `worker`."""
    tasks = (task for task in trace["tasks"] if worker in (None, task.get("worker")))
    return sum(task.get(count, 0) for task in tasks)


def _restored(data: dict[str, Any]) -> Trace:
    """Pickles name this function, so it has to stay here."""
    return Trace(data)


def _written(recorder: Recorder) -> dict[str, Any]:
    # Copies of the lists, in this order, because the request may be running on another thread.
    notes, spans, branches = list(recorder.notes), list(recorder.tasks), list(recorder.branches)
    tree: PrefixTree[str] = PrefixTree()
    tasks, relations = [], []
    for span in spans:
        prompt = _prompt(recorder, span, tree)
        tasks.append(_task(span, prompt, tree))
        relations.append(_relation(recorder, span, prompt) if not recorder.samples else None)
    output = recorder.output and recorder.output.split.text
    samples = recorder.samples or _guessed_samples(recorder, spans, relations)
    winner = next((each.span for each in recorder.samples or () if each.is_winner), None)
    chosen = winner.id if winner else _guessed_winner(output, tasks, tree)
    request = {
        "seed": plain(recorder.seed),
        **_course(recorder.request),
        "output": output,
        "chosen": chosen,
        "metadata": recorder.metadata,
    }
    return {
        "version": FORMAT_VERSION,
        **_filled(request),
        "branches": [
            _filled(
                {
                    "id": branch.id,
                    "parent": branch.parent,
                    "path": plain(branch.path),
                    "controller": branch.controller,
                    **_course(branch),
                }
            )
            for branch in branches
        ],
        "tasks": tasks,
        "samples": [_sample(each, tasks) for each in samples],
        "notes": [_filled(note | {"data": note["data"] or None}) for note in notes],
    }


def _prompt(recorder: Recorder, span: TaskSpan, tree: PrefixTree[str]) -> str:
    if not span.prompt_is_ids:
        return "".join(recorder.texts.pieces(span.prompt))
    text = _decoded(span.tokenizer, list(chain(*recorder.id_lists.pieces(span.prompt))))
    # Encoding may have put a first token before a text that another task has without it.
    first = getattr(span.tokenizer, "bos_token", None)
    if isinstance(first, str) and text.startswith(first):
        bare = text.removeprefix(first)
        return min(text, bare, bare.removeprefix(" "), key=lambda t: -tree.match(t)[1])
    return text


def _task(span: TaskSpan, prompt: str, tree: PrefixTree[str]) -> dict[str, Any]:
    output = span.output if isinstance(span.output, str) else _decoded(span.tokenizer, span.output)
    base, shared = tree.match(prompt)
    tree.add(prompt + output, span.id)
    split = span.split if span.split.text == output else split_thinking(output)
    logprobs = span.logprobs and _shading(output, span.tokenizer, span.output_ids, span.logprobs)
    return _filled(
        {
            "id": span.id,
            "branch": span.branch,
            "type": span.type,
            "worker": span.worker,
            **_course(span),
            "yields": span.yields,
            "seed": span.seed,
            **span.tokens,
            "base": base,
            "shared": shared or None,
            "prompt": prompt[shared:] or None,
            "output": output or None,
            "thinking": split.reply_start or None,
            "finish_reason": span.finish_reason,
            "logprobs": logprobs or None,
            "scoring": span.scoring or None,
            "score": plain(span.score),
            "pruned": span.pruned or None,
        }
    )


def _sample(mark: SampleMark, tasks: list[dict[str, Any]]) -> dict[str, Any]:
    (text, thinking, unfinished), (answer, group) = mark.split, mark.ballot or (None, None)
    is_stated = mark.span is not None and tasks[mark.span.id].get("output", "") == text
    return _filled(
        {
            "task": mark.span and mark.span.id,
            "branch": plain(mark.branch),
            "text": None if is_stated else text,
            "thinking": thinking or None,
            "unfinished": unfinished or None,
            "finish_reason": mark.finish_reason,
            "tokens": mark.tokens,
            "answer": plain(answer),
            "group": group,
            "score": plain(mark.score),
        }
    )


# The next three functions guess what a controller that is not ours has not marked.
def _relation(recorder: Recorder, span: TaskSpan, prompt: str) -> str | None:
    """Whether a task's prompt `is` the request's, or `has` it inside."""
    asked = recorder.prompt
    if span.prompt_is_ids or not isinstance(asked, str):
        ids = chain(*recorder.id_lists.pieces(span.prompt)) if span.prompt_is_ids else ()
        return "is" if list(ids) == list(asked) else None
    if prompt == asked or prompt.endswith(chat_text([{"role": "user", "content": asked}])):
        return "is"
    return "has" if asked in prompt else None


def _guessed_samples(
    recorder: Recorder, spans: list[TaskSpan], relations: list[str | None]
) -> list[SampleMark]:
    """What was generated from the prompt, or else from prompts that the controller made of it."""
    found: dict[str | None, list[SampleMark]] = defaultdict(list)
    for span, relation in zip(spans, relations, strict=True):
        tokens = span.tokens.get("generated_tokens", 0) - span.tokens.get("discarded_tokens", 0)
        if tokens and span.status != "failed":
            reason = span.finish_reason or ("cancelled" if span.status == "cancelled" else None)
            path = recorder.branches[span.branch].path
            found[relation].append(
                SampleMark(span, path, span.split, reason, tokens, span.ballot, span.score)
            )
    # Branches interleave in any order, but each keeps its own.
    samples = sorted(found["is"] or found["has"], key=lambda each: each.branch)
    return samples or ([recorder.output] if recorder.output else [])


def _guessed_winner(
    output: str | None, tasks: list[dict[str, Any]], tree: PrefixTree[str]
) -> int | None:
    """The task that wrote the request's output, or the last part of it that any task wrote."""
    if not output or not tasks:
        return None
    whole: int | None = next((task["id"] for task in tasks if task.get("output") == output), None)
    if whole is not None:
        return whole
    prompt = tasks[0].get("prompt", "")
    owner, length = tree.match(prompt + output)
    return owner if length - len(prompt) > len(output) / 2 else None


def _course(span: Span) -> dict[str, Any]:
    return {"start": span.start, "end": span.end, "status": span.status, "error": span.error}


def _filled(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _decoded(tokenizer: Any, ids: Sequence[int]) -> str:
    try:
        return str(tokenizer.decode(list(ids), skip_special_tokens=False))
    except Exception:
        # There is no tokenizer, or these are not its ids.
        return "".join(f"<{token}>" for token in ids)


def _shading(
    text: str, tokenizer: Any, ids: Ids | None, logprobs: list[float] | list[dict[str, float]]
) -> dict[str, list[Any]] | None:
    """Each token's logprob, and its length in `text`. One that left no text has the length 0."""
    pieces = _pieces(tokenizer, ids or ())
    lengths, values, position = [], [], 0
    for row in logprobs:
        if isinstance(row, dict):
            # A server lists the alternatives and the sampled token together.
            fits = (piece for piece in row if text.startswith(piece, position))
            piece = max(fits, key=len, default="")
            value = row.get(piece, 0.0)
        else:
            piece, value = next(pieces), row
        length = _length(text, position, piece)
        lengths.append(length)
        # Neither NaN nor an infinity gets through.
        values.append(round(value, 3) if -1000 < value <= 0 else 0.0 if value > 0 else -1000.0)
        position += length
    return {"lengths": lengths, "values": values} if position else None


def _length(text: str, position: int, piece: str) -> int:
    found = text.find(piece, position, position + len(piece) + _SLACK)
    if found >= 0:
        return found + len(piece) - position
    # A stop string may have cut the last token short.
    rest = text[position : position + len(piece)]
    return len(rest) if piece.startswith(rest) else 0


def _pieces(tokenizer: Any, ids: Ids) -> Iterator[str]:
    """What each token adds. A token that ends in the middle of a character adds nothing."""
    context = start = 0
    for end in range(1, len(ids) + 1):
        text = _decoded(tokenizer, ids[context:end])
        if text.endswith("\ufffd") and end - start < _CHARACTER_TOKENS:
            yield ""
            continue
        yield text[len(_decoded(tokenizer, ids[context:start])) :]
        context, start = start, end
