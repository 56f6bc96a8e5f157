"""Monte Carlo tree search over steps of reasoning (Hao et al., 2023, "Reasoning via Planning")."""

import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from scaffold_cpu.records import require_above_zero, require_positive

from ..runtime.controller import Controller, Step, Steps
from ..tasks.task import GenerationTask
from .native_reward import scored
from .steps import MAX_STEP_TOKENS, STEP_SEPARATOR, StepSearch, Tree, has_ended, is_lost


@dataclass(eq=False)
class _Node:
    text: GenerationTask
    children: dict[str | None, "_Node"] = field(default_factory=dict)
    # How many next steps have been sampled here. Equal ones are one child.
    tries: int = 0
    # Of each rollout that came through here, the node that it ended at.
    endings: list["_Node"] = field(default_factory=list)
    # Whether no rollout can start here or below.
    is_spent: bool = False


class TreeSearchController(StepSearch):
    """Writes `rollouts` texts, each from the most promising step of the earlier ones to its end.

    From the root, the search follows the child with the best upper confidence bound, until a
    step has had fewer than `branching` continuations. Only whole texts are scored, so a scorer
    that knows nothing of steps will do. The answer is the best of them. The result's metadata
    has `rollouts`, and the `scores` of the different texts, best first.
    """

    def __init__(
        self,
        scorer: Controller,
        tokenizer: Any,
        *,
        sampling_params: Mapping[str, Any] | None = None,
        rollouts: int = 8,
        branching: int = 2,
        exploration: float = 0.5,
        step_separator: str = STEP_SEPARATOR,
        max_step_tokens: int = MAX_STEP_TOKENS,
    ) -> None:
        super().__init__(scorer, tokenizer, sampling_params, step_separator, max_step_tokens)
        require_positive(rollouts=rollouts, branching=branching)
        require_above_zero(exploration=exploration)
        self.rollouts = rollouts
        self.branching = branching
        self.exploration = exploration

    def process(self, tasks: Sequence[GenerationTask], **kwargs: Any) -> Steps:
        tree = self._new_tree(tasks, "tree search")
        root = _Node(tree.root)
        scores: dict[_Node, float] = {}

        while len(root.endings) < self.rollouts:
            # Short texts soon use up every step's tries. Further rollouts then start afresh.
            path = [root] if root.is_spent else self._select(root, _values(scores))
            path += yield from _roll_out(path[-1], tree)
            if (ending := path[-1]) not in scores:
                (scores[ending],) = yield from scored(self.scorer, [ending.text], **kwargs)
            for node in reversed(path):
                node.endings.append(ending)
                is_full = has_ended(node.text) or node.tries >= self.branching
                node.is_spent = is_full and all(each.is_spent for each in node.children.values())

        ranked = sorted(scores, key=lambda node: (is_lost(node.text), -scores[node]))
        best_first = [scores[node] for node in ranked]
        self._conclude(tasks[0], ranked[0].text, rollouts=len(root.endings), scores=best_first)

    def _select(self, root: _Node, values: Mapping[_Node, float]) -> list[_Node]:
        def bound(child: _Node) -> float:
            visits = len(child.endings)
            mean = sum(values[ending] for ending in child.endings) / visits
            return mean + self.exploration * math.sqrt(math.log(len(path[-1].endings)) / visits)

        path = [root]
        while path[-1].tries >= self.branching:
            path.append(max((c for c in path[-1].children.values() if not c.is_spent), key=bound))
        return path


def _roll_out(node: _Node, tree: Tree) -> Generator[Step, None, list[_Node]]:
    """Continue a text to its end. Its steps stay in the tree, for later rollouts to branch from."""
    path = []
    while not has_ended(node.text):
        (text,) = yield from tree.grow([node.text])
        node.tries += 1
        node = node.children.setdefault(text.output_str, _Node(text))
        path.append(node)
    return path


def _values(scores: Mapping[_Node, float]) -> dict[_Node, float]:
    """Each score's rank, from 0 to 1, so that `exploration` means the same with any scorer."""
    keys = {node: (not is_lost(node.text), score) for node, score in scores.items()}
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys.values())))}
    return {node: ranks[key] / max(1, len(ranks) - 1) for node, key in keys.items()}
