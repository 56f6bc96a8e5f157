"""What a model answers, recorded in the same way on one rank and on several.

As a program, it observes a file of cases on every rank of the job, and replaces the file's content.
"""

import pickle
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from scaffold_cpu import LLM, ModelLoadError, SamplingParams

PROMPT = [10 + 7 * position % 22 for position in range(45)]
OTHER_PROMPTS = [list(range(10 + n, 14 + 6 * n)) for n in range(4)]


def observe(model, **options):
    with LLM(model, **options) as llm:
        seen = SimpleNamespace(info=llm.model_info, stats=llm.stats())
        read = SamplingParams(max_tokens=1, return_context_logits=True)
        if seen.info.num_labels is None:
            params = SamplingParams(
                max_tokens=12, ignore_eos=True, logprobs=0, hidden_layers=[0, 1], logits_from=-1
            )
            seen.alone = llm.generate(PROMPT, params)
            seen.in_batch = llm.generate([*OTHER_PROMPTS, PROMPT], params)[-1]
            seen.echoed = llm.generate(PROMPT, replace(params, exclude_input_from_output=False))
            seen.samples = llm.generate(PROMPT, replace(params, n=4, seed=1, temperature=1.0))
        seen.logits = llm.generate(PROMPT, read).context_logits
        seen.accepted_tokens = llm.stats().accepted_tokens
        return seen


def observe_on_ranks(ranks, cases, folder):
    """`cases` maps a name to (model, options). Gives what was seen, or the error, by name."""
    from engine.mpi.mpi_jobs import finish, mpi_job

    file = folder / "cases.pickle"
    file.write_bytes(pickle.dumps(cases))
    with mpi_job(ranks, __file__, file, ranks) as job:
        run = finish(job, timeout=240)
    assert (run.returncode, run.stderr) == (0, "")
    return pickle.loads(file.read_bytes())


def main(file, ranks):
    seen = {}
    for name, (model, options) in pickle.loads(file.read_bytes()).items():
        # The other ranks would exit after each model. Going on saves starting a job for each.
        with suppress(SystemExit):
            try:
                seen[name] = observe(model, tensor_parallel_size=ranks, **options)
            except (ModelLoadError, ValueError) as error:
                seen[name] = error
    if seen:
        file.write_bytes(pickle.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
