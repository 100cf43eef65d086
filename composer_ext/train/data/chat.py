"""A conversation becomes tokens, through the tokenizer's chat template.

An answer is learnt after exactly the text that the model is given when it generates that answer. Some templates
write the earlier turns differently once another follows: Qwen3's drops their reasoning, and Mistral's moves the system
turn. No one text then holds every answer in its right context, so the conversation becomes several examples.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from datetime import date
from typing import Any, NamedTuple

from composer_ext.errors import ComposerExtError, first_line
from composer_ext.train.data.rows import first_surrogate, shown
from composer_ext.train.data.tokenizer import Tokenizer

Message = dict[str, Any]
ANSWERER = "assistant"
_ROLES = {role: role for role in ("system", "user", ANSWERER, "tool", "developer", "ipython")}
_ROLES |= {"human": "user", "gpt": ANSWERER}  # ShareGPT's names.
# Some templates write today's date, which would give other tokens on another node or after a resume. This line,
# put before a template, takes the place of the function that transformers gives it for that.
_DATE_CODES = (*(f"%{letter}" for letter in "YymdeBbAaHMSFT"), "%-d", "%-m")
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('{code}', '{date(2025, 1, 1).strftime(code)}')" for code in _DATE_CODES)
    + " }}{% endmacro %}\n"
)


class Turn(NamedTuple):
    prompt: Sequence[int]
    """All that comes between the last answer and this one."""
    answer: Sequence[int]
    learnt: bool


class BadRow(Exception):
    """The cause, and the fix where that is not to mend the row. The caller knows which row it is."""


def messages_of(value: Any) -> list[Message]:
    """The messages, with the keys and roles that templates expect."""
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise BadRow(f"Its messages are {shown(value)}, not a list of objects with `role` and `content`.")
    return [_message(message, number) for number, message in enumerate(value, start=1)]


def is_answer(message: Message) -> bool:
    """Whether there is something to learn in it. `weight: 0` is OpenAI's way to leave an answer out."""
    said = message["content"].strip() or message.get("tool_calls")
    return message["role"] == ANSWERER and bool(said) and message.get("weight") != 0


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._pretrained = tokenizer.pretrained
        if not getattr(self._pretrained, "chat_template", None):
            raise ComposerExtError(
                f"The tokenizer `{tokenizer.name}` has no chat template.",
                "Rows with `messages` need one, which transformers (the `hf` extra) applies.",
                "Set tokenizer.name to the model's instruction-tuned version, give tokenizer.kwargs.chat_template, "
                "or write the rows as `prompt` and `response`.",
                id="chat-template-missing",
            )
        special = [token.content for token in self._pretrained.added_tokens_decoder.values() if token.special]
        self._stops = (*special, *filter(None, [self._pretrained.eos_token]))

    def turns(self, messages: list[Message], tools: Any, answers: dict[int, bool]) -> list[list[Turn]]:
        """The turns of each example. `answers` gives the positions of answers, and whether to learn each."""
        texts: list[str] = []
        spans: list[list[tuple[int, int, bool]]] = []
        for position, learnt in answers.items():
            prompt = self._render(messages[:position], tools, add_generation_prompt=True)
            whole = self._render(messages[: position + 1], tools)
            if learnt and messages[position].get("tool_calls"):
                self._require_tool_calls_written(messages[: position + 1], tools, whole)
            text = prompt + self._answer(prompt, whole)
            if not (texts and prompt.startswith(texts[-1])):
                texts.append("")
                spans.append([])
            texts[-1] = text
            spans[-1].append((len(prompt), len(text), learnt))
        pairs = zip(texts, spans, strict=True)
        return [self._tokenized(text, found) for text, found in pairs if any(learnt for *_, learnt in found)]

    def skips_tools(self, messages: list[Message], tools: Any) -> bool:
        return self._is_written_as(self._render(messages, tools), messages, None)

    def _is_written_as(self, text: str, messages: list[Message], tools: Any) -> bool:
        try:
            return self._render(messages, tools) == text
        except BadRow:  # The template can't do without what was taken away.
            return False

    def _render(self, messages: list[Message], tools: Any, add_generation_prompt: bool = False) -> str:
        if not messages:
            raise BadRow("It begins with an answer.")
        try:
            text = self._pretrained.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                chat_template=_FIXED_DATE + self._pretrained.get_chat_template(tools=tools),
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise BadRow(f"The chat template refuses it. {first_line(error)}") from None
        require_whole_characters(text)
        return text

    def _require_tool_calls_written(self, messages: list[Message], tools: Any, whole: str) -> None:
        """A template that knows no tools skips the calls in silence, and the model would learn to say nothing."""
        without = {key: value for key, value in messages[-1].items() if key != "tool_calls"}
        if self._is_written_as(whole, [*messages[:-1], without], tools):
            raise BadRow(
                "The chat template does not write its `tool_calls`.",
                "Remove the row, or give a template with tools in tokenizer.kwargs.chat_template.",
            )

    def _answer(self, prompt: str, whole: str) -> str:
        """What the model must generate: up to the token at which it stops, and not the template's newline after it."""
        answer = whole[len(prompt) :]
        if not whole.startswith(prompt) or not answer.strip():
            raise BadRow(
                f"The chat template prompts for an answer with {prompt[-40:]!r}, and does not write the answer after "
                f"that text: the conversation ends in {whole[-80:]!r}.",
                "Write the answer as the template prompts for it, or give another in tokenizer.kwargs.chat_template.",
            )
        if answer.rstrip().endswith(self._stops):
            return answer.rstrip()
        if not self._pretrained.eos_token:
            raise BadRow(
                "Nothing would end its answer: the chat template writes no special token there.",
                "Name one of the tokenizer's tokens in tokenizer.kwargs.eos_token.",
            )
        return answer + self._pretrained.eos_token

    def _tokenized(self, text: str, spans: list[tuple[int, int, bool]]) -> list[Turn]:
        """Tokenized whole, as transformers does it. A token with any of an answer's text is the answer's."""
        encoded = self._pretrained(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        turns, done = [], 0
        for start, end, learnt in spans:
            first = max(bisect_right(offsets, start, key=lambda offset: offset[1]), done)
            last = bisect_left(offsets, end, key=lambda offset: offset[0])
            turns.append(Turn(ids[done:first], ids[first:last], learnt))
            done = last
        return turns


def end_of_answer(tokenizer: Tokenizer) -> int | None:
    """The token with which a model learns to end its answers. None if the tokenizer can't write a plain chat."""
    messages = [{"role": "user", "content": "Hello."}, {"role": ANSWERER, "content": "Hello."}]
    try:
        [[turn]] = ChatTemplate(tokenizer).turns(messages, None, {1: True})
    except (BadRow, ComposerExtError):
        return None
    return turn.answer[-1]


def require_whole_characters(text: str) -> None:
    if half := first_surrogate(text):
        raise BadRow(f"It has {half!a}, which is half of a character.")


def _message(given: Message, number: int) -> Message:
    role, content = given.get("role", given.get("from")), given.get("content", given.get("value"))
    # Templates skip a role that they don't know, in silence.
    if not isinstance(role, str) or (known := _ROLES.get(role.strip().lower())) is None:
        raise BadRow(f"The role of message {number} is {shown(role)}, not system, user, assistant or tool.")
    if content is None and given.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(isinstance(it, dict) and isinstance(it.get("text"), str) for it in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadRow(f"The content of message {number} is {shown(content)}, not text.")
    if given.get("weight") not in (None, 0, 1):
        raise BadRow(f"The weight of message {number} is {shown(given['weight'])}, not 0 or 1.")
    rest = {key: value for key, value in given.items() if value is not None and key not in ("from", "value")}
    return rest | {"role": known, "content": content}
