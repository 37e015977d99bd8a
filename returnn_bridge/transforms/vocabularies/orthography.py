"""The symbols of RETURNN's orthography files, where ``[bracketed]`` spans are single labels."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from returnn_bridge.core.types import IntArray, PathLike
from returnn_bridge.transforms.vocabularies.label_files import LabelTable
from returnn_bridge.transforms.vocabularies.lookup import Labels, Words

_BRACKET = re.compile(r"([\[\]])")


class Orthography(Words):
    """Characters or words, then ``postfix``; ``replacements`` maps a symbol to other text.

    ``word_end`` stands for each space between characters. The remaining options are those of
    RETURNN's ``parse_orth_opts``.
    """

    def __init__(
        self,
        labels: Labels,
        file: PathLike,
        unknown_label: str | None,
        word_end: str | None,
        replacements: Mapping[str, str],
        *,
        word_based: bool = False,
        prefix: Sequence[str] = (),
        postfix: Sequence[str] = (),
        remove_chars: str = "(){}",
        collapse_spaces: bool = True,
        final_strip: bool = True,
        upper_case_special: bool = True,
        square_brackets_for_specials: bool = True,
    ):
        LabelTable.of(labels, file)  # so that a fault names the file
        super().__init__(labels=labels, unknown_label=None)
        self.vocab_file = file
        self.unknown_id = self.id_of("unknown_symbol", unknown_label)
        self._word_based = word_based
        self._ends = list(prefix), list(postfix)
        self._removed = dict.fromkeys(map(ord, remove_chars or ""))
        self._collapse, self._strip = collapse_spaces, final_strip
        self._upper, self._brackets = upper_case_special, square_brackets_for_specials
        self._replacements = {old: self._symbols(new) for old, new in replacements.items()}
        self._space = " "
        if word_end is not None and not word_based:
            self._space = word_end
            self._replacements[" "] = [word_end]

    def split(self, texts: list[str], seeds: IntArray | None) -> Sequence[Sequence[str]]:
        prefix, postfix = self._ends
        rows = [prefix + self._symbols(self._tidy(text)) + postfix for text in texts]
        if self._collapse and not self._replacements:
            return rows
        return [self._replaced(row) for row in rows]

    def join(self, labels: list[str]) -> str:
        return (" " if self._word_based else "").join(labels)

    def settings(self) -> Any:
        flags = self._word_based, self._collapse, self._strip, self._upper, self._brackets
        return (
            "orthography",
            flags,
            self._space,
            self._ends,
            list(self._removed),
            self._replacements,
        )

    def _replaced(self, row: list[str]) -> list[str]:
        """Spaces that come to stand side by side count once."""
        symbols: list[str] = []
        for old in row:
            for new in self._replacements.get(old, (old,)):
                if new != self._space or not symbols or symbols[-1] != new:
                    symbols.append(new)
        return symbols

    def _tidy(self, text: str) -> str:
        text = text.translate(self._removed)
        if self._collapse:
            text = " ".join(text.split())
        return text.strip() if self._strip else text

    def _symbols(self, text: str) -> list[str]:
        if "[" not in text or not self._brackets:
            return text.split() if self._word_based else list(text)
        # Even entries lie outside of brackets; odd ones are spans, which may nest or stay open.
        runs: list[list[str]] = [[]]
        depth = 0
        for part in _BRACKET.split(text):
            if part == "[" and not depth:
                runs.append([])
            runs[-1].append(part)
            if part == "]" and depth == 1:
                runs.append([])
            depth = max(depth + (part == "[") - (part == "]"), 0)
        symbols: list[str] = []
        for number, run in enumerate(map("".join, runs)):
            if number % 2:
                symbols.append(run.upper() if self._upper else run)
            elif not self._word_based:
                symbols += run
            else:
                words = run.split()
                if number and run[:1].strip():  # a word goes on after its span
                    symbols[-1] += words.pop(0)
                symbols += words
        return symbols
