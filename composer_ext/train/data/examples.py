"""A row of fine-tuning data becomes examples: token ids, and which of them the model learns."""

import json
from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from composer_ext.errors import ComposerExtError
from composer_ext.train.config.data import DatasetConfig
from composer_ext.train.data.chat import (
    ANSWERER,
    BadRow,
    ChatTemplate,
    Message,
    Turn,
    is_answer,
    messages_of,
    require_whole_characters,
)
from composer_ext.train.data.collate import IGNORED_LABEL
from composer_ext.train.data.rows import Row, shown
from composer_ext.train.data.tokenizer import Tokenizer
from composer_ext.train.data.tokens import document_ending

MOST_IDS = 2**30
_COLUMNS = ("messages", "conversations", "system", "tools", "prompt", "response", "completion", "turns")
_READY_COLUMNS = ("input_ids", "labels", "attention_mask")
_OPTIONAL_COLUMNS = ("system", "tools", "attention_mask")


class Example(NamedTuple):
    ids: np.ndarray
    learnt: np.ndarray


class Note(StrEnum):
    """What a user should know of a row. These are stored in the cache."""

    NO_ANSWER = "no answer"
    CUT_BEFORE_ANSWER = "cut before an answer"
    CUT_IN_ANSWER = "cut in an answer"
    EARLIER_ANSWERS = "earlier answers"
    SEVERAL_EXAMPLES = "several examples"
    COLUMN_UNUSED = "column unused"


class ExampleMaker:
    def __init__(
        self, tokenizer: Tokenizer, settings: DatasetConfig, renamed: Mapping[str, str] | None, length: int
    ) -> None:
        self._tokenizer, self._renamed, self._length = tokenizer, renamed, length
        self._all_answers, self._shortest_prompt = settings.target_responses == "all", settings.shortest_learnt_prompt
        # Naming some columns must not drop those that go with them.
        usual = [it for it in _OPTIONAL_COLUMNS if it not in renamed.values()] if renamed else _COLUMNS + _READY_COLUMNS
        self._column_of = {name: name for name in usual} | dict(renamed or {})
        self.columns = [*self._column_of.values()]
        pretrained = tokenizer.pretrained
        template = None if pretrained is None else [pretrained.chat_template, pretrained.special_tokens_map]
        self.identity = [tokenizer.identity, template, renamed, length, self._all_answers, self._shortest_prompt]

    def __call__(self, row: Row) -> tuple[list[Example], set[Note]]:
        notes: set[Note] = set()
        try:
            uncut = self._examples(self._values(row), notes)
        except BadRow as error:
            cause, fix, *_ = *error.args, "Mend or remove the row."
            raise ComposerExtError(
                f"{row.place}: the row is not an example.", cause, fix, id="row-not-example"
            ) from None
        if not uncut:
            return [], {Note.NO_ANSWER}
        if len(uncut) > 1:
            notes.add(Note.SEVERAL_EXAMPLES)
        kept = []
        for ids, learnt in uncut:
            if not learnt[: self._length].any():
                notes.add(Note.CUT_BEFORE_ANSWER)
                continue
            if learnt[self._length :].any():
                notes.add(Note.CUT_IN_ANSWER)
            end = np.flatnonzero(learnt[: self._length])[-1] + 1  # No token after the last learnt one has any effect.
            kept.append(Example(ids[:end], learnt[:end]))
        return kept, notes

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer)

    def _values(self, row: Row) -> dict[str, Any]:
        """Under the usual names, and without those that are null."""
        values = {name: row.values[it] for name, it in self._column_of.items() if row.values.get(it) is not None}
        values.setdefault("messages", values.pop("conversations", None))
        values.setdefault("response", values.pop("completion", None))
        values = {name: value for name, value in values.items() if value is not None}
        forms = ({"input_ids", "labels"}, {"turns"}, {"messages"}, {"prompt", "response"})
        if not any(form <= values.keys() for form in forms):
            wanted = "`messages`, or `prompt` and `response`, or `input_ids` and `labels`"
            if self._renamed:
                wanted = " and ".join(f"`{column}`" for column in self._renamed.values())
            nulls = [column for column in self.columns if column in row.values and row.values[column] is None]
            raise BadRow(
                f"It needs {wanted}. Its keys are {list(row.values)[:10]}{f', and {nulls} are null' if nulls else ''}.",
                "Mend the row, or name your columns, as in `preprocessing_fn: {prompt: question, response: answer}`.",
            )
        return values

    def _examples(self, values: dict[str, Any], notes: set[Note]) -> list[Example]:
        if "input_ids" in values and "labels" in values:
            found = [_ready(values)]
        elif "turns" in values:
            found = [self._joined(self._tokenized_turns(values["turns"], notes))]
        elif "messages" in values or isinstance(values["prompt"], list):
            parts = [values["messages"]] if "messages" in values else [values["prompt"], values["response"]]
            messages = [message for part in parts for message in messages_of(part)]
            if values.get("system") and not any(message["role"] == "system" for message in messages):
                messages = messages_of([{"role": "system", "content": values["system"]}]) + messages
            found = [self._joined(turns) for turns in self._chat(messages, values.get("tools"), notes)]
            _note_unused(values, ("system",), [message["content"] for message in messages], notes)
            if "messages" in values and not _ends_with_answer(messages, str(values.get("response", "")).strip()):
                notes.add(Note.COLUMN_UNUSED)
        else:
            found = [self._joined(self._pair(values["prompt"], values["response"]))]
            _note_unused(values, ("system", "tools"), [values["prompt"]], notes)
        for example in found:
            example.learnt[:1] = False  # Nothing predicts it, least of all the example before it in a packed row.
        return [example for example in found if example.learnt.any()]

    def _chat(self, messages: list[Message], tools: Any, notes: set[Note]) -> list[list[Turn]]:
        positions = [position for position, message in enumerate(messages) if message["role"] == ANSWERER]
        learnt = self._chosen([position for position in positions if is_answer(messages[position])], positions, notes)
        if not learnt:
            return []
        if isinstance(tools, str):  # Tables often hold them as JSON, since their schemas differ.
            try:
                tools = json.loads(tools or "null")
            except (ValueError, RecursionError):
                raise BadRow(f"`tools` is {shown(tools)}, not a list.") from None
        # Where prompts are learnt, the other answers must be told from them.
        needed = learnt if self._shortest_prompt is None else [at for at in positions if at <= learnt[-1]]
        turns = self._template.turns(messages, tools or None, {position: position in learnt for position in needed})
        if tools and self._template.skips_tools(messages[: learnt[-1] + 1], tools):
            notes.add(Note.COLUMN_UNUSED)
        return turns

    def _chosen(self, answers: list[int], turns: Sequence[int], notes: set[Note]) -> list[int]:
        """Which of the turns that have an answer are learnt."""
        if self._all_answers:
            return answers
        last = [turn for turn in answers if turn == turns[-1]]
        if len(last) < len(answers):
            notes.add(Note.EARLIER_ANSWERS)
        return last

    def _pair(self, prompt: Any, response: Any) -> list[Turn]:
        """As llm-foundry has it: each is tokenized alone, with no template and nothing between them."""
        for name, text in (("prompt", prompt), ("response", response)):
            if not isinstance(text, str):
                raise BadRow(f"Its {name} is {shown(text)}, not a string.")
            require_whole_characters(text)
        if not response.strip():
            return []
        prompt_ids, answer_ids = (ids.tolist() for ids in self._tokenizer.encode([prompt, response]))
        return [Turn(self._tokenizer.opening + prompt_ids, self._ended(answer_ids), True)]

    def _tokenized_turns(self, given: Any, notes: set[Note]) -> list[Turn]:
        """llm-foundry's converter writes these: each turn has the prompt as `input_ids` and the answer as `labels`."""
        if not isinstance(given, list) or not all(isinstance(turn, dict) for turn in given):
            raise BadRow(f"`turns` is {shown(given)}, not a list of objects with `input_ids` and `labels`.")
        pairs = [(_ids(turn, "input_ids").tolist(), _ids(turn, "labels").tolist()) for turn in given]
        learnt = self._chosen([at for at, (_, answer) in enumerate(pairs) if answer], range(len(pairs)), notes)
        if not learnt:
            return []
        turns = [Turn(*pair, at in learnt) for at, pair in enumerate(pairs[: learnt[-1] + 1])]
        return [*turns[:-1], turns[-1]._replace(answer=self._ended(list(turns[-1].answer)))]

    def _ended(self, answer: list[int]) -> list[int]:
        ending = document_ending(self._tokenizer)
        return answer if answer[-1:] == ending[-1:] else answer + ending

    def _joined(self, turns: Sequence[Turn]) -> Example:
        ids: list[int] = []
        learnt: list[bool] = []
        for turn in turns:
            prompt_learnt = self._shortest_prompt is not None and len(turn.prompt) >= self._shortest_prompt
            ids += [*turn.prompt, *turn.answer]
            learnt += [prompt_learnt] * len(turn.prompt) + [turn.learnt] * len(turn.answer)
        return Example(np.array(ids, np.uint32), np.array(learnt, bool))


def _note_unused(values: Mapping[str, Any], columns: Sequence[str], texts: Sequence[str], notes: set[Note]) -> None:
    """A column that is empty, or only repeats some of the texts that are used, loses nothing."""
    for column in columns:
        given = str(values.get(column, "")).strip()
        if given != "[]" and not any(given in text for text in ("", *texts)):
            notes.add(Note.COLUMN_UNUSED)


def _ends_with_answer(messages: list[Message], answer: str) -> bool:
    """A short answer, such as "yes", is often part of the question too, so only the last message counts."""
    return not answer or any(it["role"] == ANSWERER and it["content"].strip() == answer for it in messages[-1:])


def are_aligned(ids: np.ndarray, labels: np.ndarray) -> bool:
    """Whether each label is its token, or -100."""
    return ids.shape == labels.shape and bool(((labels == ids) | (labels == IGNORED_LABEL)).all())


def _ready(values: dict[str, Any]) -> Example:
    ids, labels = _ids(values, "input_ids"), _ids(values, "labels", IGNORED_LABEL)
    if not are_aligned(ids, labels):
        raise BadRow(
            f"Its {len(labels):,} labels are not its {len(ids):,} input_ids, with -100 for those not to be learnt.",
            "Give labels as transformers takes them: as long as input_ids, and not shifted.",
        )
    real = _ids(values, "attention_mask") if "attention_mask" in values else np.ones_like(ids)
    if real.shape != ids.shape or real.max(initial=0) > 1:
        raise BadRow("Its attention_mask is not a 0 or 1 for each of its input_ids.")
    return Example(ids[real == 1].astype(np.uint32), labels[real == 1] != IGNORED_LABEL)


def _ids(values: Mapping[str, Any], column: str, also: int = 0) -> np.ndarray:
    given = values.get(column)
    if not isinstance(given, list):
        raise BadRow(f"`{column}` is {shown(given)}, not a list of token ids.")
    for value in given:
        if not isinstance(value, int) or not (0 <= value < MOST_IDS or value == also):
            raise BadRow(f"`{column}` has {shown(value)}, which is not a token id.")
    return np.array(given, np.int64)
