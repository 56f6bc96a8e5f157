"""Agent libraries finish a task with a tool, in their default settings, on a real model."""

import asyncio
import json
from contextlib import closing

import pytest
from pydantic import BaseModel
from support.serving import MODEL, serving

pytestmark = pytest.mark.heavy

QUESTION = "What is the door code of the room named Cedar?"
CODE = "4817"


@pytest.fixture(scope="module")
def granite():
    with serving("ibm-granite/granite-4.0-350m") as server:
        yield server


@pytest.fixture(scope="module")
def loop():
    """One for all, since the libraries keep their connections."""
    with closing(asyncio.new_event_loop()) as loop:
        yield loop
        loop.run_until_complete(loop.shutdown_asyncgens())


@pytest.fixture(autouse=True)
def _environment(granite, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", granite.url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")


@pytest.fixture
def door_code(granite):
    """The tool. A test must call it, and reach the server through the Responses route."""
    rooms = []

    def door_code(room: str) -> str:
        """Look up the door code of a room, by the room's name."""
        rooms.append(room)
        return CODE

    def responses():
        return granite.metric("requests_total", route="/v1/responses", status="200")

    before = responses()
    yield door_code
    assert "cedar" in rooms[0].lower()
    assert responses() >= before + 2


def test_the_official_client(door_code):
    from openai import OpenAI

    parameters = {"type": "object", "properties": {"room": {"type": "string"}}}
    tool = {"type": "function", "name": "door_code", "description": door_code.__doc__}
    tools = [tool | {"parameters": parameters | {"required": ["room"]}}]
    items = [{"role": "user", "content": QUESTION}]

    with OpenAI() as client:
        items += client.responses.create(model=MODEL, input=items, tools=tools).output
        output = door_code(**json.loads(items[-1].arguments))
        items += [{"type": "function_call_output", "call_id": items[-1].call_id, "output": output}]

        assert CODE in client.responses.create(model=MODEL, input=items, tools=tools).output_text


@pytest.mark.parametrize("stream", [False, True])
def test_the_agents_sdk(door_code, loop, stream):
    from agents import Agent, Runner, function_tool, set_tracing_disabled

    set_tracing_disabled(True)
    agent = Agent(name="Porter", model=MODEL, tools=[function_tool(door_code)])

    async def run():
        if not stream:
            return await Runner.run(agent, QUESTION)
        result = Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result

    assert CODE in loop.run_until_complete(run()).final_output


@pytest.mark.parametrize("stream", [False, True])
def test_pydantic_ai(door_code, loop, stream):
    from pydantic_ai import Agent

    agent = Agent(f"openai:{MODEL}", tools=[door_code])

    async def run():
        if not stream:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream(QUESTION) as result:
            return await result.get_output()

    assert CODE in loop.run_until_complete(run())


class Room(BaseModel):
    name: str
    floor: int


@pytest.mark.parametrize("library", ["agents", "pydantic_ai"])
def test_nested_arguments_in_parallel_calls(loop, library):
    codes = {("cedar", 2): "4817", ("birch", 3): "9052"}
    question = "I need two door codes at once: room Cedar on floor 2, and room Birch on floor 3."

    def door_code(room: Room, building: str | None = None) -> str:
        """Look up the door code of one room."""
        return codes[room.name.lower(), room.floor]

    if library == "agents":
        from agents import Agent, ModelSettings, Runner, function_tool, set_tracing_disabled

        set_tracing_disabled(True)
        tools, settings = [function_tool(door_code)], ModelSettings(temperature=0)
        agent = Agent(name="Porter", model=MODEL, tools=tools, model_settings=settings)
        result = loop.run_until_complete(Runner.run(agent, question))
        text, turns = result.final_output, [each.output for each in result.raw_responses]
    else:
        from pydantic_ai import Agent

        agent = Agent(f"openai:{MODEL}", tools=[door_code], model_settings={"temperature": 0})
        result = loop.run_until_complete(agent.run(question))
        text, turns = result.output, [each.parts for each in result.all_messages()[1:]]

    assert len(turns[0]) == 2, turns[0]
    assert all(code in text for code in codes.values()), text
