import copy
from enum import Enum

from tensorrt_llm.logger import logger


class Controller:
    def clone(self):
        return copy.deepcopy(self)


class NativeGenerationController(Controller):
    class WorkerTag(Enum):
        GENERATION = "generation"

    def __init__(self, sampling_params):
        self.sampling_params = sampling_params

    def process(self, tasks):
        logger.info("generating for", len(tasks), "tasks")
        for task in tasks:
            task.worker_tag = self.WorkerTag.GENERATION
            for name, value in self.sampling_params.items():
                if getattr(task, name) is None:
                    setattr(task, name, value)
        yield tasks
