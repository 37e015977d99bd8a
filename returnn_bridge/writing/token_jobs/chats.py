"""Chats as text, and where in it the assistant speaks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from returnn_bridge.core.errors import ConfigError, DataError

CHATML = "chatml"
ASSISTANT = "assistant"
_OTHER_ROLES = ("system", "developer", "user", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": ASSISTANT}

Turn = dict[str, Any]


class Rendered(NamedTuple):
    """A chat's text, and the stretches of it, in characters, that are the assistant's turns."""

    text: str
    spoken: list[tuple[int, int]]


def turns_of(chat: Any, system_prompt: str) -> list[Turn]:
    """The turns with the keys ``role`` and ``content``, which Hugging Face's templates read."""
    if not isinstance(chat, list | tuple) or not chat:
        raise DataError(f"must be a text or a list of turns, not {chat!r:.80}")
    turns = [{"role": "system", "content": system_prompt}] if system_prompt else []
    for number, turn in enumerate(chat, 1):
        # Arrow fills in nulls for the keys that only other turns have.
        own = {k: v for k, v in turn.items() if v is not None} if isinstance(turn, Mapping) else {}
        role = own.get("role") or _SHAREGPT_ROLES.get(str(own.get("from")), own.get("from"))
        content = next((own[key] for key in ("content", "message", "value") if key in own), None)
        if not isinstance(role, str) or not isinstance(content, str):
            cause = f"turn {number} needs the texts 'role' and 'content' (or 'message')"
            raise DataError(f"{cause}, but is {turn!r:.80}")
        turns.append({**own, "role": role, "content": content})
    return turns


def refuse_unknown_assistant(turns: list[Turn]) -> None:
    """An assistant under another name would leave the mask of its turns false."""
    roles = dict.fromkeys(turn["role"] for turn in turns)
    for role in roles:
        misspelt = role != ASSISTANT and role.strip().lower() == ASSISTANT
        if misspelt or (ASSISTANT not in roles and role not in _OTHER_ROLES):
            raise DataError(
                f"has the role {role!r}, but assistant_only keeps only the turns of {ASSISTANT!r}; "
                "rename the roles"
            )


def chatml_turn(turn: Turn) -> str:
    return f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n"


class Template:
    """A Jinja chat template, which ``transformers`` renders in its sandbox."""

    def __init__(self, tokenizer: Any, text: str | None):
        self._tokenizer, self._text = tokenizer, text

    @classmethod
    def of(cls, tokenizer: Any, chosen: str | None) -> Template | None:
        """The template that was chosen, or else the tokenizer's own. None stands for ChatML."""
        if chosen == CHATML or not (chosen or getattr(tokenizer, "chat_template", None)):
            return None
        if not hasattr(tokenizer, "apply_chat_template") or (chosen and "{" not in chosen):
            raise ConfigError(
                f"chat_template={chosen!r:.60} must be {CHATML!r}, or else the text of a Jinja "
                "template, with a transformers tokenizer as the vocabulary"
            )
        return cls(tokenizer, chosen)

    def identity(self) -> list[Any]:
        """All that the rendered text depends on."""
        return [self._text or self._tokenizer.chat_template, self._tokenizer.special_tokens_map]

    def render(self, turns: list[Turn], find_spoken: bool) -> Rendered:
        text = self._render(turns)
        spoken = [
            (
                self._prefix(turns[:at], text) if at else self._preamble(turn),
                self._prefix(turns[: at + 1], text),
            )
            for at, turn in enumerate(turns)
            if find_spoken and turn["role"] == ASSISTANT
        ]
        return Rendered(text, spoken)

    def _preamble(self, first: Turn) -> int:
        """The length of what the template puts before the first turn, such as a system prompt."""
        once = self._render([first])
        try:
            again = self._render([first, first]).removeprefix(once)
        except DataError:  # it insists that the roles alternate
            return 0
        return len(once) - len(again) if once.endswith(again) else 0

    def _prefix(self, turns: list[Turn], whole: str) -> int:
        text = self._render(turns)
        if not whole.startswith(text):
            raise DataError(
                f"the chat template rewrites turn {len(turns)} once others follow it, so the "
                "assistant's tokens cannot be told apart; pass another chat_template="
            )
        return len(text)

    def _render(self, turns: list[Turn]) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(turns, chat_template=self._text, tokenize=False)
            )
        except ImportError as error:
            raise ConfigError(f"{error}; install the 'huggingface' extra") from error
        except Exception as error:  # a template may raise anything
            raise DataError(f"the chat template failed: {error}") from error
