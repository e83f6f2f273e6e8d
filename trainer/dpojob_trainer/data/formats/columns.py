"""The column names that dpojob knows, and what a row's own names say about it."""

import functools
import re
from collections.abc import Container
from dataclasses import dataclass

from dpojob_api.spec.data import Columns, Data
from dpojob_trainer.data.row import Row, folded
from dpojob_trainer.data.text_example import DatasetFormat

# The first of these that a row has is its prompt.
PROMPTS = {
    "prompt": DatasetFormat.TEXT,
    "conversations": DatasetFormat.SHAREGPT,
    "messages": DatasetFormat.MESSAGES,
    "instruction": DatasetFormat.ALPACA,
    **dict.fromkeys(("question", "query", "problem", "input"), DatasetFormat.ORCA),
    **dict.fromkeys(("user_prompt", "user_message", "user_input", "user_query"), DatasetFormat.ORCA),
    "conversation": DatasetFormat.SHAREGPT,
    "contents": DatasetFormat.VERTEX,
    **dict.fromkeys(("context", "history"), DatasetFormat.ORCA),
}
CONVERSATIONS = ("messages", "conversations", "conversation")
RESPONSES = ("chosen", "response", "output", "answer")
COMPLETIONS = ("completion", "response", "output", "answer", "solution", "target", "chosen")
VERDICTS = ("label", "kto_tag")
"""The columns that say whether a single answer is good."""
DOCUMENT = "text"
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
EARLIER = ("history", "chat_history", "conversation_history", "context", "contexts")
TOOLS = ("tools", "functions", "tool_config", "rejected_tools")
TEMPLATE_ARGUMENTS = ("chat_template_kwargs", "documents", *TOOLS)
MEDIA = {
    f"{owner}{medium}{ending}"
    for owner in ("", "chosen_", "rejected_")
    for medium in ("image", "img", "video", "audio")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files", "_bytes", "_base64")
}
# The better answer's column and the worse one's, and the format that they show, if the prompt does not.
PAIRS = {
    ("chosen", "rejected"): None,
    ("preferred_output", "non_preferred_output"): None,
    ("chosen_response", "rejected_response"): None,
    ("response_chosen", "response_rejected"): None,
    ("chosen_messages", "rejected_messages"): DatasetFormat.LLAMA_FACTORY,
    ("messages", "rejected_messages"): DatasetFormat.SWIFT,
    **{(name, "rejected_response"): DatasetFormat.SWIFT for name in RESPONSES},
}
LISTS = ("answers", "responses", "completions", "candidates", "generations", "outputs", "output")
SCORES = ("score", "rating", "reward", "overall_score", "fine_grained_score", "avg_rating", "pm_score")
RANKS = ("rank", "ranking")
SCALES = ("overall_preference", "preference_strength")
LABELS = ("label", "labels", "winner", "preferred", "preference", "choice", "better", "better_response_id", "chosen")
_NUMBERED = re.compile(r"((?:response|answer|output|completion|conversation|human_ref)_?)([a-h]|\d\d?)")
_NAMES = {
    *COMPLETIONS,
    *VERDICTS,
    *PROMPTS,
    *SYSTEM,
    *LABELS,
    *SCALES,
    *LISTS,
    *(name for pair in PAIRS for name in pair),
}


@dataclass(frozen=True)
class Header:
    """The known names among a row's columns, by what they hold. They are folded, and in order of precedence."""

    prompts: tuple[str, ...]
    beside_prompt: tuple[str, ...]
    template_arguments: tuple[str, ...]
    media: tuple[str, ...]
    pairs: tuple[tuple[str, str], ...]
    numbered: tuple[str, ...]
    """Two or more answers with names such as response_a and response_b."""
    lists: tuple[str, ...]


@functools.lru_cache(16)
def header(names: tuple[str, ...]) -> Header:
    """Sorts a row's names. Rows with the same names share the result."""
    has = set(map(folded, names))
    stems: dict[str, list[str]] = {}
    for found in filter(None, map(_NUMBERED.fullmatch, sorted(has))):
        stems.setdefault(found[1], []).append(found[0])
    numbered = [group for group in stems.values() if len(group) > 1]
    return Header(
        prompts=tuple(name for name in PROMPTS if name in has),
        beside_prompt=tuple(name for name in (*SYSTEM, *EARLIER) if name in has),
        template_arguments=tuple(name for name in TEMPLATE_ARGUMENTS if name in has),
        media=tuple(sorted(has & MEDIA)),
        pairs=tuple(pair for pair in PAIRS if has.issuperset(pair)),
        numbered=tuple(numbered[0]) if len(numbered) == 1 else (),
        lists=tuple(name for name in LISTS if name in has),
    )


def named_in(columns: Columns) -> set[str]:
    """The folded names of the columns that `data.columns` gives a part to."""
    names = (columns.prompt, columns.input, columns.system, columns.chosen, columns.rejected, columns.label)
    return {folded(name) for name in (*names, columns.completion, columns.weight, *(columns.answers or ())) if name}


def is_known(data: Data, name: str) -> bool:
    """Whether a cell with this folded text would be a column's name."""
    given = {folded(test.column) for test in data.filters or ()} | (named_in(data.columns) if data.columns else set())
    return name in _NAMES or name in given or bool(_NUMBERED.fullmatch(name))


def prompt_column(row: Row, columns: Columns, others: Container[str]) -> str | None:
    """The column with the prompt, if there is one. `others` are the folded names of those that hold something else."""
    for setting in ("prompt", "input", "system"):
        if (name := getattr(columns, setting)) and name not in row:
            raise row.missing(name, f"data.columns.{setting}")
    if columns.prompt:
        return columns.prompt
    if row.has_value("prompt"):
        return "prompt"
    present = [name for name in header(row.names).prompts if name not in others]
    # A context or a history does not stand in for a question that is blank.
    present = [name for name in present if name not in EARLIER and row.get(name) is not None] or present
    return next((name for name in present if row.has_value(name)), present[0] if present else None)
