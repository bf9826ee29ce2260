"""What transformers makes of a chat with tools, by published templates that come with TRL."""

import importlib.util
import json
import pathlib
import sys

from transformers.utils.chat_template_utils import render_jinja_template

NAMES = ["qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_coder", "llama3_1", "llama3_2", "gemma"]
NAMES += ["mistral_7b_v0_3", "mistral_nemo", "mistral_medium_3_5", "smollm2", "smollm3", "phi3"]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "description": "The weather.", "parameters": CITY}
CALL = {"name": "weather", "arguments": {"city": "Zürich"}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is it warm?"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "abc123xyz", "type": "function", "function": CALL}],
    },
    {"role": "tool", "tool_call_id": "abc123xyz", "content": "21 degrees"},
]
BEGUN = [CHAT[1], {"role": "assistant", "content": "It is "}]


def tools(directory):
    trl = pathlib.Path(importlib.util.find_spec("trl").origin).parent
    offered = [{"type": "function", "function": TOOL}]
    names = {"bos_token": "<s>", "eos_token": "</s>"}
    found = {}
    for name in NAMES:
        source = (trl / "chat_templates" / f"{name}.jinja").read_text()
        # The answers are kept, so they must not hold the date.
        source = source.replace("strftime_now(", "'today'.format(")

        def text(chat, source=source, **how):
            try:
                return render_jinja_template([chat], chat_template=source, **names, **how)[0][0]
            except Exception:
                return None

        whole = text(CHAT, tools=offered, add_generation_prompt=True)
        found[name] = {"source": source, "text": whole}
        found[name]["begun"] = text(BEGUN, continue_final_message=True)
    answers = {"templates": found, "chat": CHAT, "tools": offered, "begun": BEGUN}
    pathlib.Path(directory).mkdir()
    pathlib.Path(directory, "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
