"""An agent's loop: chat, run the tools that the reply asks for, and chat again."""

from collections.abc import Generator, Sequence
from enum import Enum
from typing import Any

from scaffold_cpu.llm import Prompt
from scaffold_cpu.records import require_positive

from ..runtime.controller import Controller, Step, Steps, only_task
from ..tasks.messages import ToolMessage
from ..tasks.task import ChatTask, MCPCallTask, ScaffoldingOutput

# With this tool, upstream's agents say that they are done.
_LAST_TOOL = "complete_task"


class ChatWithMCPController(Controller):
    """Sends each tool call, as an `MCPCallTask`, to the worker tagged `TOOLCALL`.

    It stops at the first reply that calls no tool, after a call of `complete_task`, or after
    `max_iterations` replies.
    """

    class WorkerTag(Enum):
        TOOLCALL = "tool_call"

    _inner = ("generation_controller",)

    def __init__(
        self,
        generation_controller: Controller,
        system_prompts: Any = None,
        max_iterations: int = 3,
        tools: list[Any] | None = None,
    ) -> None:
        super().__init__()
        require_positive(max_iterations=max_iterations)
        self.generation_controller = generation_controller
        self.system_prompts = system_prompts
        self.max_iterations = max_iterations
        self.tools = tools

    def generate(self, prompt: Prompt, **kwargs: Any) -> Generator[Step, None, ScaffoldingOutput]:
        if not isinstance(prompt, str):
            raise ValueError("ChatWithMCPController needs the prompt as text, not as token ids")
        chat = ChatTask.create_from_prompt(prompt, self.system_prompts, self.tools)
        yield from self.process([chat], **kwargs)
        chat.output_str = chat.last_assistant_content()
        return chat.create_scaffolding_output()

    def process(self, tasks: Sequence[ChatTask], **kwargs: Any) -> Steps:
        chat = only_task(tasks)
        for _ in range(self.max_iterations):
            yield from self.generation_controller.process([chat], **kwargs)
            calls = [
                MCPCallTask.create_mcptask(
                    call.id, call.function.name, call.function.arguments, self.WorkerTag.TOOLCALL
                )
                for call in chat.messages[-1].tool_calls or ()
            ]
            if not calls:
                return
            yield calls
            chat.add_messages(map(_as_message, calls))
            if any(call.tool_name == _LAST_TOOL for call in calls):
                return


def _as_message(call: MCPCallTask) -> ToolMessage:
    streams = {"trace_stdout": call.result_stdout, "trace_stderr": call.result_stderr}
    return ToolMessage(call.result_str or "", call.tool_call_id or "", **streams)
