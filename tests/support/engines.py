"""Real engines that a test can step into."""

from scaffold_cpu import LLM
from scaffold_cpu.engine.looper import start_engine


class Tap:
    """Passes on to `inner` whatever a test has not replaced."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def tapped_llm(model, **options):
    """An `LLM` and a wrapper of its engine, on which a test may replace any method."""
    loaded = start_engine(model, options)
    tap = Tap(loaded.engine)
    return LLM(loaded._replace(engine=tap)), tap
