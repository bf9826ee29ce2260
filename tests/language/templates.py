"""Small chat templates in each form of tool call, and tiny models that have them."""

import json

import tokenizers

from tests.language.support import edited, folder

_TURNS = """
{%- if tools %}<|turn|>tools{{ '\\n' }}{{ tools | map(attribute='function') | list | tojson }}</s>{% endif %}
{%- for message in messages %}
    {{- '<|turn|>' + message.role + '\\n' }}
    {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls %}
        {%- set name, arguments = call.function.name, call.function.arguments | tojson %}CALL
    {%- endfor %}</s>
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|turn|>assistant\\n' + (reasoning_effort or '') }}
    {%- if enable_thinking %}{{ '<think>\\n' }}{% elif enable_thinking is false %}<think></think>{% endif %}
{%- endif %}"""  # noqa: E501
_OBJECT = '{"name": "{{ name }}", "arguments": {{ arguments }}'
_CALLS = {
    "hermes": "{{ '\\n' * (not loop.first) }}<tool_call>\n" + _OBJECT + "}\n</tool_call>",
    "llama3": '{{ "" }}{"name": "{{ name }}", "parameters": {{ arguments }} {{- "}" }}',
    "mistral": "{{ '[TOOL_CALLS] [' if loop.first else ', ' }}"
    + _OBJECT
    + ', "id": "{{ call.id }}"}{{ "]" * loop.last }}',
    "mistral3": "[TOOL_CALLS]{{ name }}[ARGS]{{ arguments }}",
}
TEMPLATES = {name: _TURNS.replace("CALL", call) for name, call in _CALLS.items()}
TEMPLATES["plain"] = """
{%- for message in messages %}{{ '<|turn|>' + message.role + '\\n' + message.content }}</s>
{%- endfor %}{{ '<|turn|>assistant\\n' }}"""
TEXT_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIAL_TAGS = ["[TOOL_CALLS]", "[ARGS]"]


def with_template(name, target, has_tags=True):
    """A model of random weights. With `has_tags`, each tag is a token, as in the real models."""
    path = edited(folder("qwen2"), target)
    (path / "chat_template.jinja").write_text(TEMPLATES[name])
    own = tokenizers.Tokenizer.from_file(str(path / "tokenizer.json"))
    own.add_tokens(TEXT_TAGS * has_tags)
    own.add_special_tokens(SPECIAL_TAGS * has_tags)
    own.save(str(path / "tokenizer.json"))
    assert own.get_vocab_size() <= json.loads((path / "config.json").read_text())["vocab_size"]
    return path


def tool(name, strict=None, /, **properties):
    parameters = {"properties": properties, "required": [*properties]}
    function = {"name": name, "parameters": parameters | {"additionalProperties": False}}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}
