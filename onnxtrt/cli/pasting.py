"""Undoing what web pages, word processors and Windows scripts do to a command line."""

import re
from collections.abc import Collection, Sequence
from pathlib import PureWindowsPath

_DASHES = r"\-\u2010\u2011\u2012\u2013\u2014\u2015\u2212\uff0d"
_FLAG = re.compile(rf"[{_DASHES}]+(?P<name>[A-Za-z][\w{_DASHES}]*)(?P<value>=.*)?", re.DOTALL)
_JOINED = re.compile(rf"[\u00a0\u202f]+(?=[{_DASHES}])")  # the shell does not split at a no-break space
_QUOTES = str.maketrans({"\u2018": "'", "\u2019": "'"})
_CONTINUATIONS = ("\\", "^", "`")


def as_typed(argv: Sequence[str], known: Collection[str]) -> list[str]:
    """The arguments as they were meant. Only what then spells one of the `known` flags gets other dashes."""
    words = [word for argument in argv for word in _JOINED.split(argument)]
    words = [word.rstrip("\r") for word in words if not word or word.strip() not in ("", *_CONTINUATIONS)]
    if words and PureWindowsPath(words[0]).name.lower() in ("trtexec", "trtexec.exe"):
        del words[0]
    return [_flag(word, known) for word in words]


def _flag(word: str, known: Collection[str]) -> str:
    if (found := _FLAG.fullmatch(word.strip())) is None:
        return word
    name = re.sub(f"[{_DASHES}]", "-", found["name"])
    flag = next((dashes + name for dashes in ("--", "-") if dashes + name in known), None)
    value = re.sub("^=\u201c(.*)\u201d$", r"=\1", found["value"] or "")
    if flag is None:
        return word
    return flag + (value.translate(_QUOTES) if flag.lower().endswith("shapes") else value)
