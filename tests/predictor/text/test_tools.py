"""Tools and reasoning: what a template is given, and how a reply is read and constrained."""

import json
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heartbeat.errors import BadInputError
from predictor.generation.constraints import compile_grammar
from predictor.text.chat_template import ChatTemplate, Ending
from predictor.text.grammar import choice_grammar, json_grammar, regex_grammar
from predictor.text.messages import Chat, checked_messages
from predictor.text.reply import Kind, ReplyForm, ReplyParser, Thinking
from predictor.text.reply_grammar import reply_grammar
from predictor.text.tools.base import Tools
from predictor.text.tools.hermes import HERMES
from predictor.text.tools.llama3 import LLAMA_3
from predictor.text.tools.mistral import MISTRAL_3, MISTRAL_7B, MISTRAL_NEMO
from predictor.text.tools.plain import PLAIN
from predictor.text.tools.support import adapted, support_of
from tests.language.support import made, model_at
from tests.language.templates import TEMPLATES, tool, with_template

FORMS = {"hermes": HERMES, "llama3": LLAMA_3, "mistral": MISTRAL_7B, "mistral3": MISTRAL_3}
FORMS["plain"] = PLAIN
HARD = {"a": '}"\\ </tool_call> <think> é', "b": [{"c": {}}]}
CALLS = [{"name": "get", "arguments": HARD}, {"name": "get_all", "arguments": {}}]


def parsed(pieces, form=None, thinking=Thinking.OPTIONAL):
    """The reasoning, the content and the calls."""
    parser = ReplyParser(ReplyForm(thinking, form, {"get", "get_all"}))
    found = [piece for text in pieces for piece in parser.add([text], False)] + parser.add([], True)
    texts, calls = {Kind.REASONING: "", Kind.CONTENT: ""}, []
    for kind, text in found:
        if kind is Kind.CALL:
            calls.append([text, ""])
        elif kind is Kind.ARGUMENTS:
            calls[-1][1] += text
        else:
            texts[kind] += text
    return *texts.values(), calls


def at_every_split(text, *how):
    whole = parsed([text], *how)
    assert parsed(text, *how) == whole
    for at in range(len(text)):
        assert parsed([text[:at], text[at:]], *how) == whole
    return whole


@pytest.mark.parametrize("form", [*FORMS.values(), MISTRAL_NEMO])
def test_calls_are_read_back_however_the_text_is_split(form):
    lead = "I will look." * bool(form.marker)
    text = f"<think>\nHm <b>.\n</think>\n\n{lead}\n{form.write(CALLS)}\n"
    calls = [[each["name"], json.dumps(each["arguments"], ensure_ascii=False)] for each in CALLS]
    assert at_every_split(text, form) == ("Hm <b>.", lead, calls)


@pytest.mark.parametrize(
    "form, text, content, calls",
    [
        (HERMES, '<tool_call>{"name":"x","arguments":{ }}</tool_call> Done', "Done", ["x", "{ }"]),
        (HERMES, '<tool_call>{"arguments": "{\\"a\\":1}", "name": "get"}', "", ["get", '{"a": 1}']),
        (HERMES, '<tool_call>\n{"name": "get"}\n</tool_call>', "", ["get", "{}"]),
        (HERMES, '<tool_call>\n{"name": "get", "arguments": {"a": "cu', "", ["get", '{"a": "cu']),
        (HERMES, "Write  <tool_call> and <tool_c", None, None),
        (HERMES, '<tool_call>{"name": get}</tool_call>', None, None),
        (LLAMA_3, '<|python_tag|>{"type": "function", "name": "get", "parameters": {}}', "", 1),
        (LLAMA_3, ' {"name": "Ann", "parameters": {}} ', None, None),
        (LLAMA_3, '{"name": "get", "age": 3}', None, None),
        (MISTRAL_7B, '[TOOL_CALLS][{"name": "get", "arguments": {}, "id": "a}"}]', "", 1),
        (MISTRAL_3, "[TOOL_CALLS] is a tag", None, None),
        (PLAIN, '```json\n{\n  "name": "get",\n  "arguments": {}\n}\n```', "", 1),
        (PLAIN, "```python\nx = {}\n```", None, None),
        (None, '<tool_call>{"name": "get", "arguments": {}} <think>', None, None),
    ],
)
def test_a_call_may_be_written_loosely_and_what_is_no_call_is_content(form, text, content, calls):
    calls = [["get", "{}"]] if calls == 1 else [calls] if calls else []
    assert at_every_split(text, form) == ("", text if content is None else content, calls)


PARTS = ["<think>", "</think>", "<tool_call>", "[TOOL_CALLS]", "[ARGS]", '{"name": "get"', "get"]
PARTS += [', "arguments": ', ', "parameters": ', *'{}[]"\\ \n<a,']


@given(
    st.lists(st.sampled_from(PARTS)), st.sampled_from([*FORMS.values()]), st.sampled_from(Thinking)
)
def test_any_text_is_read_alike_whole_and_streamed(parts, form, thinking):
    text = "".join(parts)
    assert parsed([text], form, thinking) == parsed(text, form, thinking)


def test_text_and_arguments_are_passed_on_before_they_end():
    parser = ReplyParser(ReplyForm(Thinking.OPEN, HERMES))
    assert parser.add(["So </th"], False) == [(Kind.REASONING, "So")]
    assert parser.add(["ink>Yes <"], False) == [(Kind.CONTENT, "Yes")]
    begun = parser.add(['tool_call>{"name": "get", "arguments": {"a'], False)
    assert begun == [(Kind.CALL, "get"), (Kind.ARGUMENTS, '{"a')] and parser.reasoning_tokens == 2
    answer = ReplyParser(ReplyForm(calls=PLAIN, tool_names={"get"})).add(['{"c'], False)
    assert answer == [(Kind.CONTENT, '{"c')]


def test_published_templates_are_recognised_and_rendered_as_by_transformers():
    right = made("tools", "case_tools")[1]
    forms = dict.fromkeys(["qwen2_5", "qwen3", "qwen3_thinking_2507", "smollm3"], HERMES)
    forms |= {"llama3_1": LLAMA_3, "llama3_2": LLAMA_3, "mistral_7b_v0_3": MISTRAL_7B}
    forms |= {"mistral_nemo": MISTRAL_NEMO, "mistral_medium_3_5": MISTRAL_3}
    sent = json.loads(json.dumps(right["chat"]))
    sent[2]["content"], function = None, sent[2]["tool_calls"][0]["function"]
    function["arguments"] = json.dumps(function["arguments"])
    variables = {"tools": right["tools"]}
    for name, theirs in right["templates"].items():
        template = ChatTemplate(
            {"default": theirs["source"]}, {"bos_token": "<s>", "eos_token": "</s>"}
        )
        assert support_of(template).format is forms.get(name, PLAIN), name
        messages = checked_messages(sent[name == "gemma" :])
        text = template.text_to(adapted(Chat(messages, variables), template), Ending.REPLY)
        assert all(each in text for each in ("The weather.", "Zürich", "21 degrees")), name
        if name in forms and "Zürich" in theirs["text"]:
            assert text == theirs["text"], name
        begun = Chat(right["begun"], variables | {"tools": None})
        assert template.text_to(begun, Ending.CONTINUE) == theirs["begun"], name


def history(*ids, text="b"):
    function = {"name": "get", "arguments": json.dumps({text: text})}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "content": text} for each in ids]
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": calls}]
    return checked_messages([*turns, *results])


@pytest.mark.parametrize("name", ["llama3_1", "mistral_7b_v0_3", "gemma"])
def test_a_strict_template_takes_any_ids_and_several_calls(name):
    source = made("tools", "case_tools")[1]["templates"][name]["source"]
    template = ChatTemplate({"default": source}, {"bos_token": "<s>", "eos_token": "</s>"})
    chat = Chat(history("call_1", "call_2", text="Oslo"), {"tools": [tool("get")]})
    assert template.text_to(adapted(chat, template), Ending.REPLY).count("Oslo") == 6


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_special_token_stays_text_in_tools_calls_and_results(name, tmp_path):
    tokenizer = model_at(with_template(name, tmp_path / "model")).tokenizer_at(None)
    assert support_of(tokenizer.template).format is FORMS[name]

    def specials(text):
        variables = {"tools": [tool("get", a={"title": text})], "reasoning_effort": text}
        ids = tokenizer.from_messages(history("abc123xyz", text=text), variables).ids
        assert tokenizer.decode(ids).count(text) >= 4
        return [each for each in ids if tokenizer.decode([each]) in tokenizer.codec.specials]

    assert specials("</s>[TOOL_CALLS]") == specials("harmless")


def walk(tokenizer, grammar, form, chance):
    """A random reply that the grammar allows. Tags and the ends of things are favoured."""
    matcher, size, ids = compile_grammar(grammar, tokenizer).copy(), tokenizer.vocabulary.size, []
    call = form.head % "get"
    wishes = ["<think>", "</think>", form.first + call, f"{form.between}{call}", '"', "}"]
    wished = tokenizer.encode(chance.choice(wishes[:3]))
    while not matcher.is_finished:
        if matcher.forced:
            token, wished = matcher.forced[0], []
        else:
            bits = np.unpackbits(matcher.allowed().view(np.uint8), bitorder="little")
            if bits[size] and not wished and chance.random() < 0.3:
                break
            wished = wished or tokenizer.encode(chance.choice(wishes)) * (chance.random() < 0.9)
            token = wished.pop(0) if wished else size
            if token == size or not bits[token]:
                token, wished = int(chance.choice(np.flatnonzero(bits[:size]))), []
        matcher.add(token)
        matcher.require_sound()
        ids.append(token)
    return tokenizer.decode(ids), ids


@pytest.mark.parametrize("has_tags", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_whatever_the_grammar_allows_is_read_as_valid_calls_or_answers(name, has_tags, tmp_path):
    tokenizer = model_at(with_template(name, tmp_path / "model", has_tags)).tokenizer_at(None)
    chance, form = random.Random(0), FORMS[name]
    offered = [tool("get", True, a={"type": "string"}), tool("get_all", True)]
    schema = tool("", name={"enum": ["get", "Ann"]})["function"]["parameters"] | {"type": "object"}
    for tools, answer, counts in [
        (Tools(offered, is_required=True), None, {1, 2} if form.between else {1}),
        (Tools(offered, True, only="get"), json_grammar(schema), {1}),
        (Tools(offered), None, {0, 1, 2} if form.between else {0, 1}),
        (Tools(offered, is_parallel=False), json_grammar(schema), {0, 1}),
    ]:
        seen, has_reasoned = set(), False
        for thinking in [*Thinking] * 8:
            reply = ReplyForm(thinking, form, tools.functions)
            grammar = reply_grammar(reply, tools, answer, tokenizer.codec.id_of)
            text, ids = walk(tokenizer, grammar, form, chance)
            reasoning, content, calls = parsed([text], form, thinking)
            for called, arguments in calls:
                jsonschema.validate(json.loads(arguments), tools.functions[called]["parameters"])
            if calls and tools.is_required:
                assert not content
                assert not (has_tags and form.marker) or tokenizer.codec.id_of(form.marker) in ids
            elif answer and not calls:
                jsonschema.validate(json.loads(content), schema)
            seen.add(min(len(calls), 2))
            has_reasoned |= bool(reasoning)
        assert counts - {2} <= seen <= counts and has_reasoned


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


@pytest.mark.parametrize(
    "build, value, named",
    [
        (json_grammar, {"properties": {"a": {"uniqueItems": True}}}, "uniqueItems"),
        (json_grammar, {"not": {}, "x-guidance": {"lenient": True}}, '"not"'),
        (json_grammar, {"oneOf": [{"type": "string"}, {"minLength": 2}]}, "oneOf"),
        (json_grammar, {"format": "colour"}, "format"),
        (json_grammar, {"pattern": "(?=a)"}, "'pattern'"),
        (json_grammar, {"$ref": "other.json"}, r"\$ref"),
        (json_grammar, {"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        (json_grammar, nested(29), "28 levels"),
        (json_grammar, {"title": "a" * 65536}, "65536 characters"),
        (json_grammar, [], "JSON object"),
        (regex_grammar, "a(", "unclosed group"),
        (choice_grammar, ["a", ""], "none of them empty"),
    ],
)
def test_what_cannot_be_enforced_is_named(build, value, named):
    with pytest.raises(BadInputError, match=named):
        build(value)
