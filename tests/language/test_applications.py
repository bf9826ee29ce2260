"""Tools, reasoning, structured output and /v1/responses, on random weights.

OpenAI's client checks every reply against its own types. Biases steer the model to end things.
"""

import concurrent.futures
import json
import logging
import random
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from predictor.generation.defaults import default_sampling
from predictor.generation.requests import Sampling
from tests.language.support import SMALL, client_of, model_at
from tests.language.templates import tool, with_template
from tests.processes import wait_for
from tests.runner.serve.servers import serving

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = {"model": "default", "messages": HELLO, "seed": 1}
TOOLS = [tool("sky", hue={"enum": ["red", "blue"]}), tool("sea", deep={"type": "boolean"})]
FLAT_TOOLS = [{"type": "function", **each["function"]} for each in TOOLS]


class Sky(pydantic.BaseModel):
    hue: Literal["red", "blue"]
    is_clear: bool


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return with_template("hermes", tmp_path_factory.mktemp("models") / "hermes")


@pytest.fixture(scope="module")
def tokenizer(path):
    return model_at(path).tokenizer_at(None)


@pytest.fixture(scope="module")
def server(path):
    with serving(f"--ckpt_dir={path}", *SMALL) as server:
        yield server


@pytest.fixture
def client(server):
    return client_of(server, _strict_response_validation=True)


@pytest.fixture
def favouring(tokenizer):
    def biases(wishes):
        ids = {str(tokenizer.codec.id_of(text)): bias for text, bias in wishes.items()}
        return {"logit_bias": {str(tokenizer.codec.id_of("<think>")): -100} | ids}

    return biases


def whole_and_streamed(client, **asked):
    """The choice, after a check that a stream adds up to the same."""

    def summary(choice):
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
        reasoning = getattr(choice.message, "reasoning_content", None)
        return choice.finish_reason, choice.message.content or "", reasoning, calls

    (whole,) = client.chat.completions.create(**CHAT | asked).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**CHAT | asked, stream=True):
        state.handle_chunk(chunk)
    assert summary(state.current_completion_snapshot.choices[0]) == summary(whole)
    return whole


def prompt_of(client, tokenizer, messages=HELLO, **more):
    asked = CHAT | {"messages": messages, "max_tokens": 1}
    done = client.chat.completions.create(**asked, extra_body={"return_token_ids": True, **more})
    return tokenizer.decode(done.prompt_token_ids)


def test_a_tool_is_called_and_its_result_goes_back(client, tokenizer, favouring):
    named = {"type": "function", "function": {"name": "sea"}}
    choice = whole_and_streamed(client, tools=TOOLS, tool_choice=named, **favouring({}))
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "sea" and type(json.loads(call.function.arguments)["deep"]) is bool
    result = {"role": "tool", "tool_call_id": call.id, "content": "cold"}
    text = prompt_of(client, tokenizer, [*HELLO, choice.message, result], tools=TOOLS)
    assert text.startswith('<|turn|>tools\n[{"name": "sky"')
    assert f"{call.function.arguments}}}\n</tool_call></s><|turn|>tool\ncold</s>" in text
    assert "tools" not in prompt_of(client, tokenizer, tools=TOOLS, tool_choice="none")


def test_calls_go_on_unless_they_may_not_be_parallel(client, favouring):
    asked = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 130}
    asked |= favouring({"</s>": -100})
    cut = whole_and_streamed(client, **asked)
    assert cut.finish_reason == "length" and len({call.id for call in cut.message.tool_calls}) > 1
    one = whole_and_streamed(client, **asked, parallel_tool_calls=False)
    assert (one.finish_reason, len(one.message.tool_calls)) == ("tool_calls", 1)


def test_a_model_that_may_choose_talks_or_makes_a_strict_call(client, favouring):
    tools = [openai.pydantic_function_tool(Sky)]
    talk = whole_and_streamed(client, tools=tools, max_tokens=3, **favouring({"a": 100}))
    assert (talk.message.content, talk.message.tool_calls) == ("aaa", None)
    eager = favouring({"<tool_call>": 100, "</s>": 50})
    done = client.chat.completions.parse(**CHAT, tools=tools, **eager)
    assert isinstance(done.choices[0].message.tool_calls[0].function.parsed_arguments, Sky)


def test_a_schema_applies_after_the_reasoning(client, favouring):
    asked = {"reasoning_effort": "low", "frequency_penalty": 2, "temperature": 0}
    asked |= favouring({"a": 100, "</think>": 90})
    done = client.chat.completions.parse(**CHAT, **asked, response_format=Sky)
    message, usage = done.choices[0].message, done.usage.completion_tokens_details
    assert re.fullmatch("a+", message.reasoning_content) and isinstance(message.parsed, Sky)
    assert usage.reasoning_tokens == len(message.reasoning_content) + 1
    free = whole_and_streamed(client, **asked, max_tokens=40).message
    assert free.reasoning_content == message.reasoning_content and free.content


def test_the_templates_variables_and_the_end_of_the_chat_can_be_set(client, tokenizer):
    def ending(*more, **fields):
        return prompt_of(client, tokenizer, [*HELLO, *more], **fields).partition("Hello</s>")[2]

    turn, begun = "<|turn|>assistant\n", {"role": "assistant", "content": "It is"}
    assert ending(reasoning_effort="high") == f"{turn}high<think>\n"
    assert ending(chat_template_kwargs={"enable_thinking": False}) == f"{turn}<think></think>"
    assert ending(begun, continue_final_message=True) == f"{turn}It is"
    assert ending(begun | {"prefix": True}) == f"{turn}It is"
    assert ending(begun, add_generation_prompt=False) == f"{turn}It is</s>"


def random_schema(chance, depth=2):
    low = chance.randint(-50, 50)
    leaves = [
        {"type": "integer", "minimum": low, "exclusiveMaximum": low + chance.randint(1, 900)},
        {"type": "number", "exclusiveMinimum": low / 4, "maximum": low / 4 + 1.5},
        {"type": "integer", "multipleOf": chance.randint(2, 9)},
        {"type": "string", "minLength": chance.randint(0, 2), "maxLength": 4},
        {"type": "string", "pattern": r"^[a-c]{2}-\d$"},
        {"type": "string", "format": chance.choice(["date", "ipv4"])},
        {"type": ["boolean", "null"]},
        {"enum": ['é"\n', 1.5, None, [1]]},
        {"$ref": "#/$defs/chain"},
    ]
    if not depth:
        return chance.choice(leaves)
    one, two, three = (random_schema(chance, chance.randrange(depth)) for _ in range(3))
    properties = {"a": one, "b c": two}
    required = chance.sample([*properties], chance.randint(0, 2))
    fields = {"properties": properties, "required": required}
    return chance.choice(
        [
            {"type": "object", **fields, "additionalProperties": chance.choice([False, three])},
            {"type": "array", "items": one, "minItems": chance.randint(0, 2), "maxItems": 3},
            {"type": "array", "prefixItems": [one, two], "items": False, "minItems": 2},
            {"anyOf": [one, two]},
        ]
    )


def test_every_answer_that_ends_by_itself_validates(client, favouring):
    chain = {"type": "array", "items": {"$ref": "#/$defs/chain"}, "maxItems": 1}

    def ends(seed):
        schema = random_schema(random.Random(seed)) | {"$defs": {"chain": chain}}
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        asked = {"seed": seed, "max_tokens": 100, **favouring({'"': 3})}
        (choice,) = client.chat.completions.create(**CHAT | asked, response_format=form).choices
        if choice.finish_reason == "stop":
            answer = json.loads(choice.message.content)
            jsonschema.validate(answer, schema, format_checker=jsonschema.FormatChecker())
        return choice.finish_reason == "stop"

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(ends, range(80))) >= 50


def test_a_pattern_a_choice_or_any_object_can_be_asked_for(client, favouring):
    def texts(**fields):
        asked = {"model": "default", "prompt": "a", "n": 4, "seed": 1, "max_tokens": 60}
        return [each.text for each in client.completions.create(**asked, extra_body=fields).choices]

    assert all(re.fullmatch(r"\d{3}/é", each) for each in texts(guided_regex=r"\d{3}/é"))
    assert {*texts(structured_outputs={"choice": ["yes", "yes 🙂"]})} <= {"yes", "yes 🙂"}
    objects = texts(response_format={"type": "json_object"}, **favouring({"}": 100}))
    assert [*map(json.loads, objects)] == [{}] * 4


def test_tokens_can_be_stopped_at_demanded_hidden_and_listed(client, tokenizer, favouring):
    def answer(wishes, **fields):
        asked = {"model": "default", "prompt": [5, 6], "max_tokens": 4, **favouring(wishes)}
        more = {"return_token_ids": True, **fields}
        (choice,) = client.completions.create(**asked, extra_body=more).choices
        assert choice.prompt_token_ids == [5, 6]
        return choice.text, choice.token_ids

    a = tokenizer.codec.id_of("a")
    assert answer({"a": 100}, stop_token_ids=[a]) == ("", [a])
    assert answer({"</s>": 100, "a": 50}, min_tokens=2) == ("aa", [a, a, 1])
    assert answer({"<|turn|>": 100}, skip_special_tokens=True) == ("", [2] * 4)
    assert answer({}, min_p=1) == answer({}, temperature=0) != answer({}, seed=1)


def test_what_only_labels_a_request_changes_nothing(client):
    labels = {"metadata": {"a": "b"}, "prompt_cache_key": "k", "service_tier": "auto"}
    labels |= {"tool_choice": "auto", "parallel_tool_calls": False, "store": False}
    labels["messages"] = [HELLO[0] | {"name": "Ann"}]
    plain, labelled = (
        client.chat.completions.create(**CHAT | more, max_tokens=5) for more in ({}, labels)
    )
    assert plain.choices == labelled.choices


def test_sampling_that_is_left_unsaid_is_the_checkpoints(client, tmp_path, caplog):
    path = with_template("plain", tmp_path / "model")
    (path / "generation_config.json").write_text('{"do_sample": true, "top_k": 1, "top_p": 7}')
    with caplog.at_level(logging.INFO), serving(f"--ckpt_dir={path}", *SMALL) as server:
        own = client_of(server, _strict_response_validation=True)

        def text(client, **more):
            asked = {"model": "default", "prompt": "a", "seed": 1, "extra_body": more}
            return client.completions.create(**asked).choices[0].text

        assert text(own) == text(client, temperature=0) != text(own, top_k=0) == text(client)
        # This template knows no tools.
        asked = {"tools": [tool("sky")], "tool_choice": "required", "parallel_tool_calls": False}
        (call,) = whole_and_streamed(own, **asked).message.tool_calls
        assert (call.function.name, call.function.arguments) == ("sky", "{}")
    assert "temperature 1, top_k 1, top_p 1, min_p 0, repetition_penalty 1" in caplog.text
    assert default_sampling({"do_sample": False, "temperature": 0.7}) == Sampling()


def streamed_response(client, **asked):
    """The last response, after a check that the events build it and that a whole one is equal."""

    def without_ids(response):
        return re.sub("_[0-9a-f]{32}", "", response.model_dump_json(include={"output", "status"}))

    events = list(client.responses.create(**asked, stream=True))
    last, texts = events[-1].response, {}
    assert [each.sequence_number for each in events] == [*range(len(events))]
    assert events[0].type == "response.created" and events[-1].type == f"response.{last.status}"
    for each in events:
        if each.type.endswith(".delta"):
            texts[each.item_id] = texts.get(each.item_id, "") + each.delta
    assert [e.item for e in events if e.type == "response.output_item.done"] == last.output
    for item in last.output:
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert texts.get(item.id, "") == text
    assert without_ids(client.responses.create(**asked)) == without_ids(last)
    return last


def test_a_response_is_the_chats_answer(server, client):
    system = {"role": "system", "content": "Be brief."}
    chat = client.chat.completions.create(**CHAT | {"messages": [system, *HELLO]}, max_tokens=9)
    asked = {"model": "default", "instructions": "Be brief.", "max_output_tokens": 9}
    done = streamed_response(client, **asked, input="Hello", extra_body={"seed": 1})
    assert done.output_text == chat.choices[0].message.content
    assert done.usage.total_tokens == chat.usage.total_tokens
    assert (done.status, done.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    wait_for(lambda: server.metric("request_latency_seconds_count", subgraph="responses"))


def test_a_response_reasons_calls_and_takes_its_own_items_back(client, tokenizer, favouring):
    steering = {"frequency_penalty": 2, **favouring({"a": 100, "</think>": 90})}
    asked = {"model": "default", "temperature": 0, "reasoning": {"effort": "low"}}
    named = {"tools": FLAT_TOOLS, "tool_choice": {"type": "function", "name": "sky"}}
    first = streamed_response(client, **asked, **named, input=HELLO, extra_body=steering)
    thought, call = first.output
    assert (first.status, thought.type, call.name) == ("completed", "reasoning", "sky")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "bright"}
    asked |= {"input": [*HELLO, *first.output, result], "text_format": Sky}
    with client.responses.stream(**asked, extra_body=steering | {"return_token_ids": True}) as more:
        second = more.get_final_response()
    assert isinstance(second.output_parsed, Sky)
    assert tokenizer.decode(second.prompt_token_ids).startswith(
        f"<|turn|>user\nHello</s><|turn|>assistant\n<think>{thought.content[0].text}</think>"
        f'<tool_call>\n{{"name": "sky", "arguments": {call.arguments}}}\n</tool_call></s>'
        "<|turn|>tool\nbright</s>"
    )


def test_a_failure_within_a_streamed_response_reaches_the_client(client, gate):
    gate.clear()
    gate.passes.release()
    more = {"ignore_eos": True, "presence_penalty": 1}
    stream = client.responses.create(model="default", input="a", stream=True, extra_body=more)
    gate.error = RuntimeError("a secret")
    gate.set()
    with pytest.raises(openai.APIError, match="internal error"):
        list(stream)
    gate.error = None


UNIQUE = {"type": "array", "uniqueItems": True}


@pytest.mark.parametrize(
    "fields, param, words",
    [
        ({"guided_json": UNIQUE}, "guided_json", "uniqueItems"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "no schema"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "one of"),
        ({"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar", "not supported"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos", "its end"),
        ({"tools": [tool("a", True, b=UNIQUE)]}, "tools", "tool a.*uniqueItems"),
        ({"tools": [tool("a"), tool("a")]}, "tools", "two tools"),
        ({"tools": [tool('a"')]}, "tools", "name"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": TOOLS, "tool_choice": tool("b")}, "tool_choice", "no tool named 'b'"),
        ({"continue_final_message": True}, "continue_final_message", "assistant"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "messages"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages", "an id"),
        ({"stop_token_ids": [320]}, "stop_token_ids", "319"),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens", "0 to 2"),
        ({"input": "a", "store": True}, "store", "stores no"),
        ({"input": "a", "previous_response_id": "r"}, "previous_response_id", "stores no"),
        ({"input": [{"type": "item_reference", "id": "m"}]}, "input", "stores no"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "text"),
        ({"input": "a", "tools": [{"type": "web_search"}]}, "tools", "function"),
        ({"input": "a", "truncation": "auto"}, "truncation", "not supported"),
    ],
)
def test_what_cannot_be_done_is_a_400_that_says_why(server, fields, param, words):
    route, usual = ("responses", {}) if "input" in fields else ("chat/completions", CHAT)
    status, reply, _ = server.post(usual | fields, f"/v1/{route}")
    assert (status, reply["error"]["param"]) == (400, param)
    assert re.search(words, reply["error"]["message"])


def test_a_stored_response_cannot_be_fetched(client):
    with pytest.raises(openai.BadRequestError, match="stores no responses"):
        client.responses.retrieve("resp_1")


def test_a_tool_that_is_not_strict_may_have_any_schema_and_a_large_body(server, favouring):
    tools = [tool("a", b=UNIQUE | {"maxItems": 0})]
    fields = CHAT | {"tools": tools, "tool_choice": tool("a"), **favouring({})}
    body = json.dumps(fields).encode() + b" " * 200_000
    (call,) = server.post(body, "/v1/chat/completions")[1]["choices"][0]["message"]["tool_calls"]
    assert call["function"]["arguments"] == '{"b": []}'
