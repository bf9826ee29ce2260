"""An agent of each outside library, at its default settings. It runs in their own environment.

Each is asked one question, for an answer in words and then in a structure. Only the environment
says where the server is.
"""

import asyncio
import json
import sys

import pydantic

MODEL = "default"
QUESTION = "How warm is it in Oslo?"
cities_asked = []


class Report(pydantic.BaseModel):
    """The final answer."""

    city: str
    celsius: int


def get_weather(city: str) -> str:
    """Gives the temperature of a city."""
    cities_asked.append(city)
    return "17"


def langchain():
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model, asked = ChatOpenAI(model=MODEL), {"messages": [("user", QUESTION)]}
    *_, (_, state) = create_agent(model, [get_weather]).stream(
        asked, stream_mode=["messages", "values"]
    )
    structured = create_agent(model, [get_weather], response_format=Report).invoke(asked)
    assert isinstance(model.with_structured_output(Report).invoke(state["messages"][:-1]), Report)
    return state["messages"][-1].text, structured["structured_response"]


def litellm():
    import litellm

    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    function = {"name": "get_weather", "description": get_weather.__doc__, "parameters": parameters}

    def agent(ask):
        messages = [{"role": "user", "content": QUESTION}]
        asked = {"model": f"openai/{MODEL}", "tools": [{"type": "function", "function": function}]}
        messages.append(reply := ask(messages=messages, **asked).choices[0].message)
        for call in reply.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return ask(messages=messages, **asked).choices[0].message.content

    words = agent(lambda **a: litellm.stream_chunk_builder([*litellm.completion(**a, stream=True)]))
    structured = agent(lambda **asked: litellm.completion(**asked, response_format=Report))
    return words, Report.model_validate_json(structured)


def openai_agents():
    from agents import Agent, Runner, function_tool

    agent = Agent("Forecaster", model=MODEL, tools=[function_tool(get_weather)])

    async def both():
        streamed = Runner.run_streamed(agent, QUESTION)
        async for _ in streamed.stream_events():
            pass
        structured = await Runner.run(agent.clone(output_type=Report), QUESTION)
        return streamed.final_output, structured.final_output

    return asyncio.run(both())


def keep_to_loopback(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host not in ("127.0.0.1", b"127.0.0.1", "localhost", b"localhost", "::1"):
            raise PermissionError(f"a library tried to reach {host}")


if __name__ == "__main__":
    sys.addaudithook(keep_to_loopback)
    words, report = globals()[sys.argv[1]]()
    print(json.dumps({"cities": cities_asked, "words": words, "report": report.model_dump()}))
