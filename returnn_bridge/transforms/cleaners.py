"""Text cleaners, by the names that RETURNN configs use."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from returnn_bridge.core.checks import import_extra, one_of
from returnn_bridge.core.errors import ConfigError
from returnn_bridge.core.fingerprints import function_name

Step = Callable[[str], str]

# In the order of replacement, which shows in "Mr.Co.".
_ABBREVIATIONS = {
    "mrs": "misses",
    "mr": "mister",
    "dr": "doctor",
    "st": "saint",
    "co": "company",
    "jr": "junior",
    "maj": "major",
    "gen": "general",
    "drs": "doctors",
    "rev": "reverend",
    "lt": "lieutenant",
    "hon": "honorable",
    "sgt": "sergeant",
    "capt": "captain",
    "esq": "esquire",
    "ltd": "limited",
    "col": "colonel",
    "ft": "fort",
}
_ABBREVIATION = re.compile(rf"\b({'|'.join(_ABBREVIATIONS)})\.", re.IGNORECASE)
_SPECIAL_WORD = re.compile(r"\[.*\]|<.*>")
_LONGEST_SPELT_NUMBER = 33


@dataclass(frozen=True)
class Cleaner:
    """Steps applied in turn. It pickles if they do."""

    steps: tuple[Step, ...]
    #: The steps' names, which say all about them if they are :attr:`built_in`.
    names: tuple[str, ...]
    built_in: bool

    def __call__(self, text: str) -> str:
        for step in self.steps:
            text = step(text)
            if not isinstance(text, str):
                name = function_name(step)
                raise ConfigError(f"the text cleaner {name} must return a string, not {text!r:.80}")
        return text


def text_cleaner(spec: Any) -> Cleaner:
    """The cleaner for a callable, a name such as ``"lowercase"``, a list of those, or None."""
    if isinstance(spec, Cleaner):
        return spec
    if callable(spec):
        return Cleaner((spec,), (function_name(spec),), False)
    if isinstance(spec, str):
        return Cleaner(_named_steps(spec.strip()), (spec,), True)
    if not isinstance(spec, list | tuple | None):
        raise ConfigError(f"a text cleaner is a callable, a name or a list of those, not {spec!r}")
    parts = [text_cleaner(part) for part in spec or ()]
    return Cleaner(
        tuple(step for part in parts for step in part.steps),
        tuple(name for part in parts for name in part.names),
        all(part.built_in for part in parts),
    )


def _named_steps(spec: str) -> tuple[Step, ...]:
    name = spec.partition("(")[0].strip()
    one_of("the text cleaner", name, [*_NAMED, *_WITH_ARGUMENTS])
    if spec in _NAMED:
        return _NAMED[spec]
    try:
        call: Any = ast.parse(spec, mode="eval").body
        step = functools.partial(_WITH_ARGUMENTS[name], *map(ast.literal_eval, call.args))
        step("")
    except (SyntaxError, ValueError, TypeError, AttributeError, KeyError):
        raise ConfigError(
            f"the text cleaner {spec!r} is malformed; write a name, get_remove_chars(',.') or "
            "get_replace('old', 'new'), or pass a callable"
        ) from None
    return (step,)


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _lower_ordinary_words(text: str) -> str:
    return re.sub(r"\S+", lambda m: m[0] if _SPECIAL_WORD.match(m[0]) else m[0].lower(), text)


def _to_ascii(text: str) -> str:
    return text if text.isascii() else str(import_extra("unidecode", "cleaners").unidecode(text))


def _expand_abbreviations(text: str) -> str:
    if _ABBREVIATION.search(text):
        for short, word in _ABBREVIATIONS.items():
            text = re.sub(rf"\b{short}\.", word, text, flags=re.IGNORECASE)
    return text


def _remove(unwanted: Iterable[str], text: str) -> str:
    for part in unwanted:
        text = text.replace(part, " ")
    return _collapse_whitespace(text)


def _replace(old: str, new: str, text: str) -> str:
    return text.replace(old, new)


def _spell_numbers(text: str, margin: str = "") -> str:
    """English words for amounts, decimals, ordinals and years; ``margin`` goes around each."""
    if not re.search("[0-9]", text):
        return text
    text = re.sub(r"[0-9][0-9,]*", _without_inner_commas, text)
    text = re.sub(r"£([0-9,]*[0-9])", r"\1 pounds", text)
    text = re.sub(r"\$([0-9.,]*[0-9])", _dollars, text)
    text = re.sub(r"(?<![0-9])([0-9]+)\.([0-9]+)", r"\1 point \2", text)
    text = re.sub(r"(?<![0-9])[0-9]+(st|nd|rd|th)", _ordinal, text)
    return re.sub(r"[0-9]+", lambda m: margin + _cardinal(m[0]) + margin, text)


def _without_inner_commas(match: re.Match[str]) -> str:
    number = match[0].rstrip(",")
    return number.replace(",", "") + match[0][len(number) :]


def _dollars(match: re.Match[str]) -> str:
    parts = [part.lstrip("0") for part in match[1].replace(",", "").split(".")]
    if len(parts) > 2:
        return f"{match[1]} dollars"
    amounts = [
        f"{amount} {unit}{'' if amount == '1' else 's'}"
        for amount, unit in zip(parts, ("dollar", "cent"), strict=False)
        if amount
    ]
    return ", ".join(amounts) or "zero dollars"


def _ordinal(match: re.Match[str]) -> str:
    return match[0] if len(match[0]) > _LONGEST_SPELT_NUMBER else _words(match[0])


def _cardinal(digits: str) -> str:
    if len(digits) > 1 and (digits[0] == "0" or len(digits) > _LONGEST_SPELT_NUMBER):
        return " ".join(map(_words, digits))
    number = int(digits)
    if not 1000 < number < 3000 or 2000 <= number < 2010:
        return _words(digits, andword="")
    # These are read as years.
    century, rest = divmod(number, 100)
    ending = "hundred" if not rest else "oh " * (rest < 10) + _words(str(rest))
    return f"{_words(str(century))} {ending}"


@functools.lru_cache(maxsize=4096)
def _words(number: str, **options: str) -> str:
    return str(import_extra("inflect", "cleaners").engine().number_to_words(number, **options))


_ENGLISH = (functools.partial(_spell_numbers, margin=" "), _expand_abbreviations)
_NAMED: dict[str, tuple[Step, ...]] = {
    "lowercase": (str.lower,),
    "lowercase_keep_special": (_lower_ordinary_words,),
    "collapse_whitespace": (_collapse_whitespace,),
    "convert_to_ascii": (_to_ascii,),
    "expand_abbreviations": (_expand_abbreviations,),
    "normalize_numbers": (_spell_numbers,),
    "basic_cleaners": (str.lower, _collapse_whitespace),
    "transliteration_cleaners": (_to_ascii, str.lower, _collapse_whitespace),
    "english_cleaners": (_to_ascii, str.lower, *_ENGLISH, _collapse_whitespace),
    "english_cleaners_keep_special": (
        _to_ascii,
        _lower_ordinary_words,
        *_ENGLISH,
        _collapse_whitespace,
    ),
}
_WITH_ARGUMENTS: dict[str, Callable[..., str]] = {
    "get_remove_chars": _remove,
    "get_replace": _replace,
}
