"""Inference-time methods, with the interface of `tensorrt_llm.scaffolding`.

A controller yields tasks, workers fill them in, and `ScaffoldingLlm` connects the two.
The names in `__all__` are the public ones. The modules that define them are not.
"""

from scaffold_cpu._pickles import publish
from scaffold_cpu.answers import (
    extract_answer,
    extract_answer_from_boxed,
    extract_answer_with_regex,
    get_digit_majority_vote_result,
    get_majority_result,
)

from .controllers.beam import BeamSearchController
from .controllers.best_of_n import BestOfNController
from .controllers.checks import ExamplesController
from .controllers.deepconf import DeepConfController
from .controllers.dynasor import DynasorController
from .controllers.mcts import TreeSearchController
from .controllers.native import NativeChatController, NativeGenerationController
from .controllers.native_reward import NativeRewardController
from .controllers.particles import ParticleFilterController
from .controllers.probe import Probe as Probe
from .controllers.probe import ProbeController
from .controllers.probe import probe_features as probe_features
from .controllers.reward import ConfidenceController, JudgeController, PRMController
from .controllers.tool_loop import ChatWithMCPController
from .controllers.vote import (
    AdaptiveVoteController,
    EarlyVoteController,
    MajorityVoteController,
    WeightedVoteController,
)
from .methods.built_in import DEFAULT_SAMPLES as DEFAULT_SAMPLES
from .methods.functions import UsersFunction as UsersFunction
from .methods.functions import source_digest as source_digest
from .methods.functions import users_function as users_function
from .methods.scorers import RewardModel as RewardModel
from .methods.scorers import scorer_for
from .methods.setup import DEFAULT_MAX_TOKENS as DEFAULT_MAX_TOKENS
from .methods.setup import DEFAULT_THINKING_TOKENS as DEFAULT_THINKING_TOKENS
from .methods.setup import Setup as Setup
from .methods.strategy import DEFAULT_SAMPLING as DEFAULT_SAMPLING
from .methods.strategy import SAMPLES_HELP as SAMPLES_HELP
from .methods.strategy import STRATEGY_NAMES as STRATEGY_NAMES
from .methods.strategy import Strategy
from .methods.strategy import without_randomness as without_randomness
from .runtime.branches import ExecutionScope, current_scope, fork
from .runtime.branches import check_seed as check_seed
from .runtime.branches import derive_seed as derive_seed
from .runtime.collections import (
    ChatTokenCounter,
    DropKVCacheWorkerTag,
    GenerationTokenCounter,
    TaskCollection,
    TaskTimer,
    drop_kv_cache_scope,
    sub_request_node,
    with_task_collection,
)
from .runtime.controller import Controller, ParallelProcess
from .runtime.llm import ScaffoldingLlm
from .runtime.metrics import (
    ScaffoldingBenchRequest,
    TaskMetricsCollector,
    async_scaffolding_benchmark,
)
from .runtime.result import AbortedError, ScaffoldingResult
from .runtime.result import answer_in as answer_in
from .runtime.result import result_page as result_page
from .runtime.tracing.notes import note
from .runtime.tracing.trace import prompt_in as prompt_in
from .runtime.tracing.trace import samples_in as samples_in
from .runtime.tracing.trace import total_in as total_in
from .runtime.worker import TaskError, Worker
from .tasks.messages import (
    AssistantMessage,
    OpenAIToolDescription,
    RoleMessage,
    SystemMessage,
    ToolDescription,
    ToolMessage,
    UserMessage,
)
from .tasks.prompts import Conversation, chat_prompt
from .tasks.prompts import text_or_ids as text_or_ids
from .tasks.prompts import with_conversation as with_conversation
from .tasks.settings import SAMPLING_FIELDS as SAMPLING_FIELDS
from .tasks.task import (
    ChatTask,
    DropKVCacheTask,
    GenerationTask,
    MCPCallTask,
    RewardTask,
    ScaffoldingOutput,
    StreamGenerationTask,
    Task,
    TaskStatus,
    TokenizeTask,
)
from .tasks.task import removed_result as removed_result
from .tasks.task import split_output as split_output
from .workers.cpu import CpuWorker, RayWorker
from .workers.mcp import MCPWorker
from .workers.model import ModelWorker as ModelWorker
from .workers.openai import OpenaiWorker, TRTOpenaiWorker
from .workers.remote import RemoteServer as RemoteServer

__all__ = [
    "AbortedError",
    "AdaptiveVoteController",
    "AssistantMessage",
    "BeamSearchController",
    "BestOfNController",
    "ChatTask",
    "ChatTokenCounter",
    "ChatWithMCPController",
    "ConfidenceController",
    "Controller",
    "Conversation",
    "CpuWorker",
    "DeepConfController",
    "DropKVCacheTask",
    "DropKVCacheWorkerTag",
    "DynasorController",
    "EarlyVoteController",
    "ExamplesController",
    "ExecutionScope",
    "GenerationTask",
    "GenerationTokenCounter",
    "JudgeController",
    "MCPCallTask",
    "MCPWorker",
    "MajorityVoteController",
    "NativeChatController",
    "NativeGenerationController",
    "NativeRewardController",
    "OpenAIToolDescription",
    "OpenaiWorker",
    "PRMController",
    "ParallelProcess",
    "ParticleFilterController",
    "ProbeController",
    "RayWorker",
    "RewardTask",
    "RoleMessage",
    "ScaffoldingBenchRequest",
    "ScaffoldingLlm",
    "ScaffoldingOutput",
    "ScaffoldingResult",
    "Strategy",
    "StreamGenerationTask",
    "SystemMessage",
    "TRTOpenaiWorker",
    "Task",
    "TaskCollection",
    "TaskError",
    "TaskMetricsCollector",
    "TaskStatus",
    "TaskTimer",
    "TokenizeTask",
    "ToolDescription",
    "ToolMessage",
    "TreeSearchController",
    "UserMessage",
    "WeightedVoteController",
    "Worker",
    "async_scaffolding_benchmark",
    "chat_prompt",
    "current_scope",
    "drop_kv_cache_scope",
    "extract_answer",
    "extract_answer_from_boxed",
    "extract_answer_with_regex",
    "fork",
    "get_digit_majority_vote_result",
    "get_majority_result",
    "note",
    "scorer_for",
    "sub_request_node",
    "with_task_collection",
]

publish(globals())
