"""A schema from a job's flag, as the grammar of each reply."""

import json

from heartbeat.errors import BadInputError, excerpt
from predictor import files
from predictor.text.grammar import json_grammar
from predictor.text.reply import END_THINK, THINK, ReplyForm, Thinking
from predictor.text.reply_grammar import reply_grammar
from predictor.text.tokenizer import Prompt, Tokenizer
from predictor.text.tools.base import Tools

# Enough for a think tag that is spelt in bytes, and the line breaks after it.
_TAIL_TOKENS = 16


def read_grammar(path: str) -> str | None:
    """That of the JSON schema in a file, or None if no file is named."""
    if not path:
        return None
    with files.reading(path):
        content = files.read_bytes(path)
    try:
        return json_grammar(json.loads(content))
    except BadInputError as error:
        raise BadInputError(f"in {path}, {error}") from error
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{path} is not JSON: {excerpt(error)}") from error


def after_reasoning(answer: str | None, prompt: Prompt, tokenizer: Tokenizer) -> str | None:
    """The grammar of a reply that may reason freely, and then keeps to the grammar `answer`."""
    if not answer or (thinking := thinking_after(prompt, tokenizer)) is Thinking.NEVER:
        return answer
    return reply_grammar(ReplyForm(thinking), Tools(), answer, tokenizer.codec.id_of)


def can_think(tokenizer: Tokenizer) -> bool:
    template = tokenizer.template
    return bool(template and any(END_THINK in source for source in template.sources.values()))


def thinking_after(prompt: Prompt, tokenizer: Tokenizer) -> Thinking:
    """Whether the reply to a chat has a think block."""
    if not (prompt.is_chat and can_think(tokenizer)):
        return Thinking.NEVER
    tail = tokenizer.decode(prompt.ids[-_TAIL_TOKENS:]).rstrip()
    if tail.endswith(THINK):
        return Thinking.OPEN
    return Thinking.NEVER if tail.endswith(END_THINK) else Thinking.OPTIONAL
