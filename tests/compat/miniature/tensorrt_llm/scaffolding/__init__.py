from .controller import Controller, NativeGenerationController
from .scaffolding_llm import ScaffoldingLlm
from .task import GenerationTask, StreamGenerationTask, Task, TaskStatus
from .worker import TRTLLMWorker

__all__ = [
    "Controller",
    "GenerationTask",
    "NativeGenerationController",
    "ScaffoldingLlm",
    "StreamGenerationTask",
    "TRTLLMWorker",
    "Task",
    "TaskStatus",
]
