"""Measure MPI ranks and Ray replicas against one process, on a machine with two cores or more.

    python -m benchmarks.multiprocess

It needs the mpi and ray extras, and prints the tables of docs/performance.md.
"""

import argparse
import asyncio
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path

import psutil
from scaffold_cpu import LLM
from scaffold_cpu.scaffolding import CpuWorker, GenerationTask, RayWorker

from . import layout
from .results import describe_machine
from .speed import fresh_seed
from .workloads import WORKLOADS, Sampling, Tokens, Workload

RANK_WORKLOADS = ("single", "prefill", "batch")
# (ranks, threads of each, whether speed is measured). Four ranks may not have a core each.
RANK_LAYOUTS = ((1, 2, True), (2, 1, True), (4, 1, False))
SWEEP = Workload(prompt_tokens=128, new_tokens=32, prompts=4, samples=8)
IDLE_SECONDS = 2


def generate(
    worker: CpuWorker, prompts: list[Tokens], samples: int, new_tokens: int, sampling: Sampling
) -> list[list[Tokens]]:
    task = partial(GenerationTask, max_tokens=new_tokens, **asdict(sampling))
    groups = [[task(input_tokens=prompt) for _ in range(samples)] for prompt in prompts]

    async def run_all() -> None:
        await asyncio.gather(*(worker.run_task(task) for group in groups for task in group))

    asyncio.run(run_all())
    return [[task.output_tokens for task in group] for group in groups]


def rate(worker: CpuWorker, workload: Workload) -> float:
    return workload.counted_tokens / workload.run(partial(generate, worker), fresh_seed())


def measure_in_job(model: str, threads: int, rounds: int) -> None:
    """What each rank runs. Rank 0 prints the figures as JSON."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    ranks = [psutil.Process(pid) for pid in world.allgather(os.getpid())]
    with LLM(
        layout.checkpoint(model),
        tensor_parallel_size=world.size,
        num_threads=threads,
        enable_speculation=False,
    ) as llm:
        worker = CpuWorker(llm)
        rate(worker, WORKLOADS["single"].warm_up())
        memory = [rank.memory_info().rss for rank in ranks]
        rates = {
            name: statistics.median(rate(worker, WORKLOADS[name]) for _ in range(rounds))
            for name in (RANK_WORKLOADS if rounds else ())
        }
        ranks[-1].cpu_percent()
        time.sleep(IDLE_SECONDS)
        print(json.dumps({"memory": memory, "rates": rates, "idle": ranks[-1].cpu_percent()}))


def rank_rows(model: str, rounds: int) -> Iterable[list[str]]:
    yield [
        "Ranks × threads",
        "Resident MB of each rank",
        *(f"{name}, tok/s" for name in RANK_WORKLOADS),
        "Idle CPU of the last rank",
    ]
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    for ranks, threads, is_timed in RANK_LAYOUTS:
        options = [f"--model={model}", f"--rounds={rounds * is_timed}", f"--rank-threads={threads}"]
        output = subprocess.check_output(
            [mpiexec, "-n", str(ranks), sys.executable, "-m", __spec__.name, *options],
            cwd=layout.REPOSITORY,
            env=layout.child_environment() | {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"},
        )
        figures = json.loads(output)
        yield [
            f"{ranks} × {threads}",
            ", ".join(f"{size / 1e6:.0f}" for size in figures["memory"]),
            *(f"{figures['rates'][name]:.0f}" if is_timed else "" for name in RANK_WORKLOADS),
            f"{figures['idle']:.1f}%",
        ]


def replica_rows(model: str, rounds: int) -> Iterable[list[str]]:
    yield ["Worker", "tok/s", "Against 1 × 1", "Prompt tokens from the cache"]
    path = layout.checkpoint(model)
    starters = {
        "1 replica × 1 thread": partial(RayWorker, replicas=1, num_threads=1),
        "2 replicas × 1 thread": partial(RayWorker, replicas=2, num_threads=1),
        "`CpuWorker`, 2 threads": partial(CpuWorker, num_threads=2),
    }
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(start(path, enable_speculation=False))
            for name, start in starters.items()
        }
        # Turn by turn, so that a slow spell of the machine touches them all.
        turns = [[rate(worker, SWEEP) for worker in workers.values()] for _ in range(rounds)]
        medians = [statistics.median(rates) for rates in zip(*turns, strict=True)]
        for (name, worker), median in zip(workers.items(), medians, strict=True):
            stats = worker.llm.stats()
            hits = stats.cached_tokens / (stats.cached_tokens + stats.prefill_tokens)
            yield [name, f"{median:.0f}", f"{median / medians[0]:.2f}×", f"{hits:.1%}"]


def print_table(rows: Iterable[list[str]]) -> None:
    print()
    for number, row in enumerate(rows):
        print(f"| {' | '.join(row)} |", flush=True)
        if number == 0:
            print("|---|" + "--:|" * (len(row) - 1))


def main() -> None:
    tables = {"ranks": rank_rows, "replicas": replica_rows}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=layout.MODELS, default="360M")
    parser.add_argument("--rounds", type=int, default=3, help="a figure is their median")
    parser.add_argument("--only", choices=tables)
    parser.add_argument("--rank-threads", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_threads:
        return measure_in_job(args.model, args.rank_threads, args.rounds)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    print(f"SmolLM2-{args.model}, q8, on {describe_machine()}; median of {args.rounds}")
    for name in [args.only] if args.only else tables:
        print_table(tables[name](args.model, args.rounds))


if __name__ == "__main__":
    main()
