"""Renders a prompt as inference does, and each answer as the model would generate it, turn by turn."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from dpojob_api.schema import Json
from dpojob_trainer.data.budget import step_done
from dpojob_trainer.data.chat import reasoning
from dpojob_trainer.data.chat.coverage import leaves, lost, lost_from_answer, lost_from_context, shows
from dpojob_trainer.data.chat.dialect import Dialect
from dpojob_trainer.data.chat.frame import Frames
from dpojob_trainer.data.chat.renderer import Renderer, Unfaithful, or_another_template
from dpojob_trainer.data.chat.stops import Markers
from dpojob_trainer.data.chat.turn import Turn
from dpojob_trainer.data.errors import Drop, DroppedRow, RowError
from dpojob_trainer.data.formats.messages import Messages

TOOLS_NOTE = "The chat template cannot show some rows' tools, so they are listed at the start of the prompt."
HISTORY_NOTE = "The chat template leaves out the reasoning of the prompts' earlier turns, as it does at inference."
_SWITCH = re.compile(r"(?<![.\w'\"<])(\w+_(?:thinking|reasoning)|thinking|reasoning|think)\b(?!>)")
_MOST_SWITCHES = 8
_RESERVED = ("messages", "conversation", "chat_template", "add_generation_prompt", "continue_final_message", "tokenize")


class RewritesTurns(Unfaithful):
    """The template shows a turn otherwise once another follows it."""


@dataclass(frozen=True)
class Rendered:
    """A row as text."""

    sides: list[list[str]]
    """For each answer: what the model reads, what it generates, what it reads next, and so on. Online training has one
    side, which is the prompt alone."""
    prompt: Messages
    arguments: Json
    served: str
    """What `apply_chat_template` makes of `prompt` and `arguments`."""


class Conversations:
    """Renders rows with a tokenizer's template. It mends what it can, and raises `Unfaithful` for the rest."""

    def __init__(self, tokenizer: Any, markers: Markers) -> None:
        self.renderer, self._markers = Renderer(tokenizer), markers
        self._dialects: dict[bool, Dialect] = {}
        self._frames = Frames()
        self.notes: set[str] = set()

    def _dialect(self, arguments: Json) -> Dialect:
        # A model can have another template for rows with tools.
        if (has_tools := "tools" in arguments) not in self._dialects:
            self._dialects[has_tools] = Dialect(self.renderer, arguments | ({"tools": []} if has_tools else {}))
        return self._dialects[has_tools]

    def _turn(self, context: Messages, arguments: Json, where: str, checked: int = 0) -> Turn:
        """Renders what the model reads before it answers, and checks that the messages from `checked` on are there."""
        step_done()
        dialect = self._dialect(arguments)
        if (unseen := dialect.first_unseen(context, arguments)) is not None:
            raise lost("text", unseen, where)
        if not (served := dialect(context, arguments, prompts=True)):
            raise RowError("the chat template gives no text for the row.")
        for message in context[checked:]:
            if part := lost_from_context(served, message):
                raise lost(part, message, where)
            if reasoning.FIELD in message and not shows(served, message[reasoning.FIELD]):
                self.notes.add(HISTORY_NOTE)
        return Turn(context, served, arguments, dialect, self._frames, self._markers)

    def _in_history(self, turn: str, message: Json, continued: str) -> str | None:
        """The turn as it stands at the start of `continued`, if the template keeps all of it there.

        History may lack an empty block of reasoning, and may end the turn with another stop token.
        """
        if stop := self._markers.stop.search(continued):
            shown = continued[: stop.end()]
            if self._markers.without_end(turn)[0].endswith(shown[: stop.start()]):
                return None if lost_from_answer(shown[: stop.start()], message) else shown
        return None

    def _side(self, start: Turn, answer: Messages, where: str) -> list[str]:
        texts: list[str] = []
        turn, context, previous = start, list(start.context), answer[0]
        for number, message in enumerate(answer):
            if message["role"] != "assistant":
                context.append(message)
                continue
            before = turn.served
            if number:
                turn = self._turn(list(context), start.arguments, where, len(turn.context))
            rest = turn.served[len(before) :]
            if not texts:
                texts.append(turn.served)
            elif turn.served.startswith(before) and (shown := self._in_history(texts[-1], previous, rest)):
                texts[-1:] = shown, rest[len(shown) :]
            else:
                raise RewritesTurns(
                    f"{where} has several turns, and the chat template rewrites each once another follows, so no one "
                    "sequence holds them as they are served",
                    or_another_template("Give each row one turn of the assistant, with the earlier ones in its prompt"),
                )
            text, previous = turn.generated(message, where)
            texts.append(text)
            context.append(previous)
        if not texts:
            raise DroppedRow(Drop.EMPTY_ANSWER)
        return texts

    def _render(self, prompt: Messages, answers: dict[str, Messages], arguments: Json) -> Rendered:
        for where, messages in (("the prompt", prompt), *answers.items()):
            for message in messages:
                if calls := message.get("tool_calls"):
                    if not self._dialect(arguments).shows_calls:
                        raise lost("tool call", message, where)
                    if len(calls) > 1 and not self._dialect(arguments).shows_parallel_calls:
                        raise lost("second tool call", message, where)
        if "tools" in arguments:
            prompt, arguments = self._dialect(arguments).with_tools(prompt, arguments)
            if "tools" not in arguments:
                self.notes.add(TOOLS_NOTE)
        start = self._turn(prompt, arguments, "the prompt")
        for document in arguments.get("documents") or ():
            if not shows(start.served, max(leaves(document), key=len, default="")):
                remedy = or_another_template("Write them into the prompt")
                raise Unfaithful("the chat template leaves out the documents", remedy)
        sides = [self._side(start, answer, where) for where, answer in answers.items()]
        return Rendered(sides or [[start.served]], prompt, arguments, start.served)

    def _switches(self) -> Iterator[Json]:
        """Settings of the template's variables for reasoning, one at a time and then two."""
        names = list(dict.fromkeys(_SWITCH.findall(self.renderer.source)))[:_MOST_SWITCHES]
        for count in (1, 2):
            for chosen in itertools.combinations(names, count):
                yield from (
                    dict(zip(chosen, values, strict=True)) for values in itertools.product((True, False), repeat=count)
                )

    def _with_remedy(self, error: Unfaithful, attempt: Callable[[Json], Any]) -> Unfaithful:
        """The error with a remedy that was tried, if one of those works."""
        for switches in self._switches():
            try:
                attempt(switches)
            except (RowError, DroppedRow):
                continue
            setting = f"Set data.chatTemplateKwargs, or the row's chat_template_kwargs, to {json.dumps(switches)}"
            return type(error)(error.problem, f"{setting}, and serve the model with the same.")
        return error

    def render(self, prompt: Messages, answers: dict[str, Messages], arguments: Json) -> Rendered:
        """Renders a prompt and its answers, whose keys name them in errors."""
        if not self.renderer.source:
            raise RowError(
                "the row is a conversation, and the model has no chat template. "
                "Set model.chatTemplateFrom to a model that has one, or model.chatTemplate."
            )
        if reserved := next((name for name in arguments if name in _RESERVED), None):
            raise RowError(f'"{reserved}" is no variable of a chat template. Remove it from its keyword arguments.')
        try:
            return self._render(prompt, answers, arguments)
        except Unfaithful as error:
            raise self._with_remedy(error, lambda more: self._render(prompt, answers, arguments | more)) from None

    def as_given_to_the_template(self, rendered: Rendered) -> Messages:
        return self._dialect(rendered.arguments).written(rendered.prompt)
