"""Starts one engine on all the ranks of an MPI job."""

import logging
import os
import pickle
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, NoReturn, cast

from scaffold_cpu import _native
from scaffold_cpu._native import EngineError, ModelLoadError, RequestError
from scaffold_cpu.records import require_positive

from ..identity import LoadedModel, arithmetic_isa, load_model
from ..options import EngineOptions, ModelFiles
from ..peers import share_of_cores
from ..protocol import Engine

if TYPE_CHECKING:
    from .world import World

_log = logging.getLogger("scaffold_cpu")

# How MPICH's launcher and Open MPI's tell a process the size of its job.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")

_engines: list[Engine] = []


class RankPlace(NamedTuple):
    """Where a rank runs."""

    host: str
    allowed_cpus: frozenset[int]
    cores: int


def start_ranks(options: EngineOptions) -> LoadedModel:
    """Return on rank 0. The others serve its engine, and then raise `SystemExit`."""
    require_positive(tensor_parallel_size=options.tensor_parallel_size)
    _require_world_of(options.tensor_parallel_size or 1)
    if options.tensor_parallel_size == 1:
        return load_model(options.locate(), options)
    if any(map(_is_running, _engines)):
        raise RequestError("the other ranks serve a model already, and a job can split only one")

    from .world import join_world

    world = join_world()
    options = _agree_on_options(world, options)
    # Each rank rounds its share of a sum in the way of its own CPU.
    isas = {"isa": "+".join(world.gather_objects(arithmetic_isa(), promptly=True))}
    if world.rank != 0:
        _follow(world, options)
    files = _locate_everywhere(world, options)
    with _failing_together(world):
        loaded = load_model(files, options, communicator=world)
    _engines[:] = [loaded.engine]
    return loaded._replace(identities=[each and each | isas for each in loaded.identities])


def threads_of_each(places: list[RankPlace]) -> list[int]:
    """Ranks divide the cores that they share. One that the launcher bound keeps its own."""
    threads = []
    for rank, place in enumerate(places):
        sharers = [
            peer
            for peer, other in enumerate(places)
            if other.host == place.host and other.allowed_cpus & place.allowed_cpus
        ]
        threads.append(share_of_cores(place.cores, len(sharers), sharers.index(rank)))
    return threads


def _require_world_of(size: int) -> None:
    if size == 1:
        # One process needs no MPI.
        actual = next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), 1)
    else:
        try:
            from .world import world_size
        except (ImportError, RuntimeError) as error:  # The second, if mpi4py finds no library.
            raise ImportError(
                'tensor_parallel_size needs the mpi extra: pip install ".[mpi]". On Windows that '
                f"brings no MPI library, so install Microsoft's or Intel's too ({error})"
            ) from error
        actual = world_size()
    if actual != size:
        raise RequestError(
            f"tensor_parallel_size is {size}, but the MPI world has size {actual}: "
            f"start the program with `mpiexec -n {size} python ...`"
        )


def _is_running(engine: Engine) -> bool:
    try:
        engine.stats()
    except EngineError:
        return False
    return True


def _agree_on_options(world: "World", options: EngineOptions) -> EngineOptions:
    """Rank 0's, with this rank's threads."""
    affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    place = RankPlace(socket.gethostname(), frozenset(affinity), _native.machine_info()[1])
    try:
        offers = world.gather_objects((place, options.absolute()), promptly=True)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise RequestError(f"the options cannot be sent to other ranks: {error}") from error
    except EngineError as error:
        raise EngineError(f"{error}. Ranks exit when the first split model shuts down") from None
    places = [place for place, _ in offers]
    options = cast(EngineOptions, offers[0][1])
    threads = threads_of_each(places)
    if options.num_threads is not None:
        threads = [options.num_threads] * world.size
    if world.rank == 0:
        for rank, place in enumerate(places):
            _log.info("rank %d runs on %s with num_threads=%s", rank, place.host, threads[rank])
    return replace(options, num_threads=threads[world.rank])


def _locate_everywhere(world: "World", options: EngineOptions) -> ModelFiles:
    try:
        files = options.locate()
    except Exception as error:
        _raise_first(world.gather_objects(error))
        raise
    _raise_first(world.gather_objects(None))
    return files


@contextmanager
def _failing_together(world: "World") -> Iterator[None]:
    """The engine fails on every rank if it fails on one, but only that one knows why."""
    try:
        yield
    except (ModelLoadError, RequestError) as error:
        cause = None if isinstance(error, _native.PeerLoadError) else error
        _raise_first(world.gather_objects(cause, promptly=True))
        raise


def _raise_first(errors: list[Exception | None]) -> None:
    for rank, error in enumerate(errors):
        if error is not None:
            kind = RequestError if isinstance(error, RequestError) else ModelLoadError
            raise error if rank == 0 else kind(f"on rank {rank}: {error}") from None


def _follow(world: "World", options: EngineOptions) -> NoReturn:
    from .world import abort_job

    try:
        with _ignoring_ctrl_c():
            files = _locate_everywhere(world, options)
            with _failing_together(world):
                _native.serve_rank(str(files.weights.path), options.for_native(communicator=world))
    except (ModelLoadError, RequestError):
        pass  # Rank 0 raises it, and its script decides what that means for the job.
    except Exception as error:
        abort_job(str(error))
    raise SystemExit(0)


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """The launcher passes Ctrl-C to every rank, and it is for rank 0's script to act on."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
