"""The files that people train with: each format is read as the same plain rows, however saved."""

import csv
import json
import types

import pyarrow
import pyarrow.parquet
import pytest

from heartbeat.errors import BadInputError
from runner import measures
from runner.decode.scorers.example_files import ExampleFiles, FileRow
from runner.decode.scorers.language import rows
from runner.decode.scorers.language.formats import Reading
from runner.decode.scorers.language.outputs import Work
from runner.decode.scorers.language.trainer_settings import TrainerSettings
from runner.decode.settings import ExamplesSettings
from tests.language import test_trl
from tests.language.tasks_support import references, write

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Add\n2, 2"}
FOUR, FIVE = ({"role": "assistant", "content": text} for text in "45")
ASKED = USER["content"]
SHAREGPT = [{"from": "human", "value": ASKED}, {"from": "gpt", "value": "4"}]
# The row in the file, and its prompt, completion, choices and rejected side.
FORMATS = {
    "text": ({"prompt": "2+2=", "completion": " 4"}, ("2+2=", " 4")),
    "prompt": ({"prompt": [USER], "completion": [FOUR]}, ([USER], [FOUR])),
    "messages": ({"messages": [USER, FOUR]}, ([USER], [FOUR])),
    "beside": ({"prompt": ASKED, "messages": [USER, FOUR]}, ([USER], [FOUR])),
    "alpaca": ({"instruction": "Add", "input": "2, 2", "output": "4"}, ([USER], [FOUR])),
    "no input": ({"instruction": ASKED, "input": "", "output": "4"}, ([USER], [FOUR])),
    "history": (
        {"system": "Be brief.", "history": [[ASKED, "5"]], "instruction": ASKED, "output": "4"},
        ([SYSTEM, USER, FIVE, USER], [FOUR]),
    ),
    "sharegpt": ({"system": "Be brief.", "conversations": SHAREGPT}, ([SYSTEM, USER], [FOUR])),
    "question": ({"Question": ASKED, "Answer": 4}, ([USER], [FOUR])),
    "grpo": ({"prompt": [USER], "solution": "4"}, ([USER], [FOUR])),
    "index": ({"prompt": "2+2=", "choices": ["5", "4"], "label": 1.0}, ("2+2=", " 4", ["5", "4"])),
    "letter": (
        {"question": ASKED, "choices": [5, 4], "answer": "B", "input": ""},
        ([USER], [FOUR], ["5", "4"]),
    ),
    "arc": (
        {"question": ASKED, "choices": {"text": ["4", "5"], "label": ["X", "Y"]}, "answerKey": "X"},
        ([USER], [FOUR], ["4", "5"]),
    ),
    "pair": ({"prompt": "2+2=", "chosen": "4", "rejected": "5"}, ("2+2=", "4", [], "5")),
    "implicit": ({"chosen": "2+2 is 4", "rejected": "2+2 is 5"}, ("2+2 is", " 4", [], " 5")),
    "ultrafeedback": (
        {
            "prompt": ASKED,
            "chosen": [USER, FOUR],
            "rejected": [USER, FIVE],
            "messages": [USER, FOUR],
        },
        ([USER], [FOUR], [], [FIVE]),
    ),
    "orca": (
        {"system": "Be brief.", "question": ASKED, "chosen": "4", "rejected": "5"},
        ([SYSTEM, USER], [FOUR], [], [FIVE]),
    ),
}


def read(path, template="", **how):
    found = rows.read(ExampleFiles([str(path)], (), ExamplesSettings(files=())), template)
    return rows.rows_of(found, Reading(template=template, **{"has_chat_template": True} | how))


def parts(row):
    prompt = getattr(row.prompt, "messages", row.prompt)
    found = [prompt, row.completion, list(row.choices), row.rejected]
    return tuple(found[: 4 if row.rejected else 3 if row.choices else 2])


def saved_in_every_way(folder, row):
    yield write(folder / "lines.jsonl", [row])
    (folder / "array.json").write_text(json.dumps([row], indent=2), encoding="utf-16")
    yield folder / "array.json"
    # pandas writes a list as Python does.
    for name, mark, spelt in (("json.csv", ",", json.dumps), ("pandas.tsv", "\t", repr)):
        with open(folder / name, "w", encoding="utf-8-sig", newline="") as file:
            cells = [value if isinstance(value, str) else spelt(value) for value in row.values()]
            csv.writer(file, delimiter=mark).writerows([list(row), cells])
        yield folder / name
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), folder / "table.parquet")
    yield folder / "table.parquet"


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_reads_the_same_however_it_was_saved(tmp_path, name):
    given, right = FORMATS[name]
    for path in saved_in_every_way(tmp_path, given):
        assert list(map(parts, read(path))) == [right], path.name


def test_a_spreadsheets_row_of_totals_is_refused_and_a_question_about_a_total_is_not(tmp_path):
    path = tmp_path / "sums.csv"
    path.write_text("question,answer\n1+1,2\n2+3,5\nTotal,7\n")
    with pytest.raises(BadInputError, match="line 4 is a row of totals"):
        read(path)
    path.write_text("question,answer\n1+1,2\n2+3,5\nTotal,8\n")
    assert len(read(path)) == 3
    path.write_text("question,answer,carry\n1+1,2,0\n2+3,5,0\nTotal,8,0\n")
    assert len(read(path)) == 3


def test_what_datasets_saved_is_read_with_its_tools_and_calls():
    path, right = references()
    for name in ("shards", "two_splits", "three_splits/validation", "calls.parquet"):
        found = read(path / name)
        assert [[*r.prompt.messages, *r.completion] for r in found] == [
            row["messages"] for row in right["calls"]
        ], name
        assert found[0].prompt.variables["tools"] == right["calls"][0]["tools"]
    with pytest.raises(BadInputError, match="holds the splits train, validation, test; name"):
        read(path / "three_splits")


def test_sharegpts_calls_become_tool_calls(tmp_path):
    call = {"name": "add", "arguments": {"a": 2}}
    turns = [
        {"from": "function_call", "value": json.dumps(call)},
        {"from": "observation", "value": "4"},
    ]
    (row,) = read(
        write(tmp_path / "a.jsonl", [{"conversations": [SHAREGPT[0], *turns, SHAREGPT[1]]}])
    )
    assert row.prompt.messages[1]["tool_calls"] == [{"type": "function", "function": call}]
    assert row.prompt.messages[2] == {"role": "tool", "content": "4"}


def test_without_a_chat_template_a_question_and_an_instruction_are_plain_text(tmp_path):
    path = write(tmp_path / "a.jsonl", [FORMATS["question"][0], FORMATS["alpaca"][0]])
    question, alpaca = read(path, has_chat_template=False)
    assert parts(question) == (f"Question: {ASKED}\nAnswer:", " 4")
    assert alpaca.prompt.endswith(
        "\n\n### Instruction:\nAdd\n\n### Input:\n2, 2\n\n### Response:\n"
    )
    assert read(path, as_chat=False) == [question, alpaca]


def test_a_text_that_was_rendered_from_other_columns_is_scored_unless_answers_are_wanted(tmp_path):
    path = write(tmp_path / "a.jsonl", [FORMATS["alpaca"][0] | {"text": "Add 2, 2: 4"}])
    assert parts(read(path)[0]) == ("Add 2, 2: 4", "")
    assert parts(read(path, needs_answers=True)[0]) == ([USER], [FOUR])


def test_a_template_makes_a_prompt_from_any_columns(tmp_path):
    row = {"a": 2, "the rest": "+2", "choices": ["5", "4"], "result": "4"}
    for path in saved_in_every_way(tmp_path, row):
        how = {"target_field": "result", "takes_choices": False}
        (found,) = read(path, r"{a}{the rest} in \boxed{}, not {choices[0]} or {{a}}: ", **how)
        assert parts(found) == (r"2+2 in \boxed{}, not 5 or {a}: ", "4")
        (found,) = read(path, "{a}?\n{choices}\nAnswer:", target_field="result")
        assert parts(found) == ("2?\nA. 5\nB. 4\nAnswer:", " B", ["A", "B"])
        assert parts(read(path, "Add\n{a}, 2", as_chat=True, **how)[0]) == ([USER], [FOUR])
        with pytest.raises(BadInputError, match=r"names 'b', and the columns are .*'result'"):
            read(path, "{a} {b}")


@pytest.mark.parametrize(
    "given, message",
    [
        ([{"problem": "a", "result": "b"}], "it has 'problem', 'result'; --prompt_template"),
        ([{"question": "a", "instruction": "b"}], "could be any of 'instruction', 'question'"),
        ([{"question": "a", "answer": "b", "solution": "c"}], "any of 'answer', 'solution'"),
        ([{"question": "a", "context": "b", "answer": "c"}], "could need 'question', 'context'"),
        ([{"question": "a", "result": "b"}], "no target; .* one of 'question', 'result'"),
        ([{"prompt": "other", "messages": [USER], "target": "4"}], "both 'prompt' and 'messages'"),
        ([{"prompt": "a", "choices": ["1", "0"], "label": 1}], "by its text or by its number"),
        ([{"prompt": "a", "choices": ["x", "y"], "label": n} for n in (1, 2)], "line 2: the right"),
        ([{"prompt": "a", "choices": "['x' 'y']", "label": 0}], "two texts or more"),
        ([FORMATS["index"][0], FORMATS["text"][0]], "line 2: .* a dataset of its own"),
        ([{"question": "a", "answer": float("nan")}], "no target"),
        ([{"chosen": "yes", "rejected": "no"}], "there is no prompt"),
    ],
)
def test_an_ambiguous_file_gets_a_message_that_names_the_columns(given, message):
    with pytest.raises(BadInputError, match=message):
        rows.rows_of([FileRow(f"line {n}", n, row) for n, row in enumerate(given, 1)], Reading())


def test_few_shot_examples_are_earlier_turns_or_paragraphs(tmp_path):
    names = "sharegpt", "messages", "text"
    with_system, chat, text = read(write(tmp_path / "a.jsonl", [FORMATS[n][0] for n in names]))
    assert rows.with_shots(with_system, [chat]).prompt.messages == [SYSTEM, USER, FOUR, USER]
    assert rows.with_shots(text, [text] * 2).prompt == "2+2= 4\n\n2+2= 4\n\n2+2="
    with pytest.raises(BadInputError, match="all must be chats or all be text"):
        rows.with_shots(text, [chat])


@pytest.mark.parametrize(
    "name, loss_on",
    [
        ("messages", "all"),
        ("assistant_only", "assistant"),
        ("generation_blocks", "assistant"),
        ("prompt", "last_turn"),
        ("prompt_too", "all"),
        ("qwen3", "last_turn"),
    ],
)
def test_the_loss_can_cover_the_tokens_of_each_of_trls_settings(name, loss_on):
    right = [
        [False] + [label != -100 for label in row["labels"][1:]]
        for row in test_trl.formats()[1][name]["rows"]
    ]
    # Whatever the run's own settings are.
    for others in (
        {},
        {"is_trl": True, "assistant_only_loss": True, "completion_only_loss": False},
    ):
        trainer = TrainerSettings(loss_on=loss_on, **others)
        assert [each.counted for each in test_trl.examples(name, None, trainer)[0]] == right


def test_a_reply_is_split_into_its_reasoning_and_the_call_that_is_judged():
    example = test_trl.examples("tools")[0][0]
    call = '<tool_call>\n{"arguments": {"a": 2}, "name": "add"}\n</tool_call>'
    replies = [f"<think>\nso\n</think>\n\n{call}", f"<think>\n{call}", call.replace("2", "3")]
    work = Work(loss=False, answers=1, drops_unfinished=True)
    found = [work.output(example, [types.SimpleNamespace(text=text)]) for text in replies]
    assert [each.get("reasoning") for each in found] == ["so", call, None]
    (measure,) = measures.named(["tool_call_accuracy"]).values()
    assert measure.statistics(found)[:, 0].tolist() == [1, 0, 0]
