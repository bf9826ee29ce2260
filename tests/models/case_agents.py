"""SmolLM2 (Apache-2.0), fine-tuned for a few minutes to call tools in the form of Hermes."""

import json
import random
import sys

import torch
import transformers

TEMPLATE = """
{%- if tools %}<|im_start|>tools
{% for tool in tools %}{% set f = tool.function %}
{{ f.name }}({{ f.parameters.properties | join(', ') }}): {{ f.description }}
{% endfor %}<|im_end|>{% endif %}
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}
    {%- if message.role == 'assistant' %}{% generation %}{{ message.content }}
        {%- for call in message.tool_calls %}
            {{- '<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' }}
        {%- endfor %}<|im_end|>{% endgeneration %}
    {%- else %}{{ message.content }}<|im_end|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
CITIES = ["Rome", "Lima", "Cairo", "Tokyo", "Paris", "Quito", "Delhi", "Perth", "Kyiv", "Accra"]
# A tool's name, what it gives, a question that needs it, and the name of its result.
TOPICS = [
    ("get_weather", "temperature", "How warm is it in {}?", "celsius"),
    ("temperature", "temperature", "What is the temperature in {}?", "degrees"),
    ("count_parks", "number of parks", "How many parks has {}?", "parks"),
    ("get_height", "height", "How high is {}?", "metres"),
]
STEPS, ROWS, TRAINED_LAYERS = 50, 3, 14


def tool(name, description, *parameters):
    schema = {"properties": dict.fromkeys(parameters)}
    return {"function": {"name": name, "description": description, "parameters": schema}}


def call(name, arguments):
    calls = [{"function": {"name": name, "arguments": arguments}}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def example():
    """A call and its result, and then an answer in words, in JSON, or as a call of its own."""
    (name, what, question, unit), city = random.choice(TOPICS), random.choice(CITIES)
    number, kind = random.randint(2, 99), random.choice(["words", "words", "json", "call", "call"])
    tools, facts = (
        [tool(name, f"Gives the {what} of a city.", "city")],
        {"city": city, unit: number},
    )
    words = json.dumps(facts) if kind == "json" else f"The {what} of {city} is {number}."
    answer = {"role": "assistant", "content": words}
    if kind == "call":
        form = random.choice(["Report", "Answer", "Summary"])
        tools, answer = [*tools, tool(form, "The final answer.", *facts)], call(form, facts)
    asked = {"role": "user", "content": question.format(city)}
    return [
        asked,
        call(name, {"city": city}),
        {"role": "tool", "content": str(number)},
        answer,
    ], tools


def loss_of(model, tokenizer, messages, tools):
    made = tokenizer.apply_chat_template(messages, tools, return_assistant_tokens_mask=True)
    ids, counted = torch.tensor(made["input_ids"]), torch.tensor(made["assistant_masks"][1:])
    places = counted.nonzero()[:, 0]
    logits = model(ids[None], logits_to_keep=places).logits[0]
    return torch.nn.functional.cross_entropy(logits, ids[places + 1])


def agent(base, directory):
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = TEMPLATE
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model.requires_grad_(False)
    trained = model.model.layers[-TRAINED_LAYERS:].requires_grad_(True)
    optimizer = torch.optim.AdamW(trained.parameters(), 4e-4, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 3, STEPS)
    for _ in range(STEPS):
        for _ in range(ROWS):
            (loss := loss_of(model, tokenizer, *example())).backward()
        torch.nn.utils.clip_grad_norm_(trained.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    print(f"the last loss is {loss.item():.3f}")
    model.generation_config.do_sample = False
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
