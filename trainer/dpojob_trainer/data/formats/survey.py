"""Questions about answers in plain text that one row cannot settle: do they hold the prompt, and is there one?"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from dpojob_api.spec.data import Columns, Data
from dpojob_trainer.data.errors import RowError
from dpojob_trainer.data.formats.answers import find_answers
from dpojob_trainer.data.formats.beside import is_distinct
from dpojob_trainer.data.formats.columns import EARLIER, SYSTEM, TEMPLATE_ARGUMENTS, header, named_in
from dpojob_trainer.data.formats.messages import Template
from dpojob_trainer.data.row import Row, folded
from dpojob_trainer.data.text_example import shared_start

Sign = Callable[[str, list[str]], bool]
"""A test of whether a row's answers repeat its prompt."""

_SAMPLED_ROWS = 1000
_CHANCE = 0.1
"""The share of rows whose answers may all repeat the question, without that being the file's layout."""
_PROSE = re.compile(r"[?\uff1f]|\S\s+\S+\s+\S|\d\s*[+*=^]\s*\d|[^\x00-\x7f]{6}")
_WORD = re.compile(r"\s*(\S+\s|[^\x00-\x7f]{2})")
_REMARK = re.compile(r"(^|_)(source|note|comment|reason|rationale|explanation|feedback|critique|model|chosen|rejected)")


def opens_with(prompt: str, answers: list[str]) -> bool:
    return answers[0].lstrip().startswith(start := prompt.strip()) and answers[-1].lstrip().startswith(start)


def quotes(prompt: str, answers: list[str]) -> bool:
    return prompt.strip() in answers[0] and prompt.strip() in answers[0][: shared_start(*answers)]


class Survey:
    """Reads the source again, once for each question. Filters and `maxSamples` do not change what it finds."""

    def __init__(self, data: Data, template: Template, rows: Callable[[], Iterator[Row]], *, as_trl: bool) -> None:
        self._columns, self._template, self._rows = data.columns or Columns(), template, rows
        self._is_plain, self._as_trl = data.apply_chat_template is False, as_trl
        self._known = {*SYSTEM, *EARLIER, *TEMPLATE_ARGUMENTS, *named_in(self._columns)}
        self._signs: dict[tuple[Sign, str], Counter[bool]] = {}
        self._has_prompt = as_trl

    def _texts(self, row: Row) -> list[str]:
        try:
            texts = [item.value for item in find_answers(row, self._columns, self._template).items[:2]]
        except RowError:
            return []
        return texts if len(texts) == 2 and all(isinstance(text, str) for text in texts) else []

    def repeats(self, sign: Sign, row: Row, name: str, answers: list[str]) -> bool:
        """Whether these answers repeat the column `name`, and those of every other row do too."""
        prompt = row.get(name)
        if not (isinstance(prompt, str) and prompt.strip() and sign(prompt, answers)):
            return False
        if (sign, name) not in self._signs:
            rows = ((other.get(name), self._texts(other)) for other in self._rows())
            self._signs[sign, name] = Counter(
                sign(text, texts) for text, texts in rows if texts and isinstance(text, str) and text.strip()
            )
        signs = self._signs[sign, name]
        is_common = signs[True] > signs[False] or (signs[True] >= _CHANCE * signs.total() and is_distinct(prompt))
        if signs[False] and is_common and not self._as_trl:
            raise RowError(
                f'the answers repeat "{name}" in {signs[True]:,} rows, as here, and not in {signs[False]:,}, so the '
                "prompt would be doubled. Make the rows alike: remove the prompt from the start of the answers."
            )
        return not signs[False]

    def _questions(self, row: Row, answers: list[str]) -> Iterator[tuple[str, str]]:
        """The row's other columns that read like a question, and that the answers do not hold."""
        for key in row.unused():
            if folded(key) in self._known or _REMARK.search(folded(key)):
                continue
            if _PROSE.search(text := str(row.get(key)).strip()) and text not in answers[0]:
                yield key, text

    def require_prompt(self, row: Row) -> None:
        """Refuses a file whose answers are taken to begin with the prompt, and do not."""
        if self._has_prompt:
            return
        rows, without, starts = 0, 0, set[int]()
        questions: dict[str, set[int]] = defaultdict(set)
        for other in itertools.islice(self._rows(), _SAMPLED_ROWS):
            rows += 1
            if (texts := self._texts(other)) and not any(map(other.has_value, header(other.names).prompts)):
                length = shared_start(*texts)
                without += not _WORD.match(texts[0][:length] + " " * (length == min(map(len, texts))))
                starts.add(hash(texts[0][:length]))
                for key, text in self._questions(other, texts):
                    questions[key].add(hash(text))
        # A question differs from row to row at least as the answers' starts do. A category does not.
        column = next((key for key, texts in questions.items() if 2 * len(texts) > len(starts)), None)
        if 2 * without > rows:
            remedy = f'Set data.columns.prompt to "{column}".' if column else "Set data.columns.prompt, or add one."
            raise RowError(f"there is no prompt, and the two answers do not start alike. {row.found()} {remedy}")
        if column and not self._is_plain:
            raise RowError(
                f'there is no "prompt", and "{column}" would go unused. If it is the prompt, set data.columns.prompt '
                f'to "{column}". If both answers start with the prompt, set data.applyChatTemplate to false.'
            )
        self._has_prompt = True
