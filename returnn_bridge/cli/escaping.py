"""Text from data, made safe to show."""

from __future__ import annotations


def visible(text: object) -> str:
    """With Python's escapes for whatever a terminal would obey or hide."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def one_line(message: str) -> str:
    return visible(" ".join(line.strip() for line in message.split("\n")).strip())


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."
