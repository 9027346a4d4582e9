"""Expands one word of a shell script: its quotes, variables and arithmetic.

Only the script's own variables are known. Whatever would need a command or our environment stays in the word as
written, between two marks, so that it spoils just the values that it reaches.
"""

import contextlib
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from grpo_cli.importing.arithmetic import shell_arithmetic
from grpo_cli.importing.source import MOST_CHARACTERS

Variables = dict[str, list[str]]  # a plain variable is an array of one, as in bash
_OPEN, _CLOSE, _BREAK = "\ue000", "\ue001", "\ue002"  # of Unicode's private use, as is the next
_PRESENT = "\ue003"  # left by a pair of quotes, which make a word even of nothing
_AS_PATHS = {"HOME": ["~"], "PWD": ["."]}  # which say the same in our paths, on any machine
_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!]")
_PARAMETER = re.compile(r"(#?)(\w+|[@*])(?:\[([@*]|\d+)\])?(:?[-=+?]|##?|%%?|//?|,,|\^\^)?(.*)", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}


def unknown(text: str) -> str:
    """Stands in a word for text that is not known."""
    return _OPEN + as_written(text)[:200] + _CLOSE


def is_known(word: str) -> bool:
    return _OPEN not in word


def as_written(word: str) -> str:
    return re.sub(f"[{_OPEN}-{_PRESENT}]", "", word)


class Expander:
    """Expands words with a script's variables. In a test, one that was never set counts as empty, as in bash."""

    def __init__(self, variables: Variables, is_test: bool = False) -> None:
        self.variables, self.is_test = variables, is_test

    def words(self, text: str) -> list[str]:
        """The arguments that a word comes to."""
        return [word.replace(_PRESENT, "") for word in self._expand(text).split(_BREAK) if word]

    def value(self, text: str) -> str:
        """The word where it is not split, as in an assignment."""
        return self._expand(text, splits=False).replace(_BREAK, " ").replace(_PRESENT, "")

    def arithmetic(self, expression: str) -> str:
        with contextlib.suppress(ArithmeticError):
            return str(shell_arithmetic(self.value(expression), lambda name: "".join(self.variables.get(name, []))))
        return unknown(f"$(({expression}))")

    def _expand(self, text: str, splits: bool = True, in_quotes: bool = False) -> str:
        expanded = ""
        for piece in self._pieces(text, splits, in_quotes):
            if len(expanded := expanded + piece) > MOST_CHARACTERS:
                return unknown(text)
        return expanded

    def _pieces(self, text: str, splits: bool, in_quotes: bool) -> Iterator[str]:
        at = 0
        while at < len(text):
            piece = text[at : _end_of(text, at, in_quotes)]
            at += len(piece)
            if len(piece) == 1:
                yield _BREAK if piece in " \t\n" and splits and not in_quotes else piece
            elif piece[0] == "\\":
                yield "" if piece[1] == "\n" else piece if in_quotes and piece[1] not in '$`"\\' else piece[1]
            elif piece[0] == "'":
                yield _PRESENT + piece[1:-1]
            elif piece[0] == '"':
                is_array = re.fullmatch(r'"\$(@|\{(@|\w+\[@\]).*\})"', piece)  # an empty one makes no word
                yield ("" if is_array else _PRESENT) + self._expand(piece[1:-1], in_quotes=True)
            elif piece.startswith("$'"):
                yield re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[1]), piece[2:-1])
            elif piece.startswith("$((") and piece.endswith("))"):
                yield self.arithmetic(piece[3:-2])
            elif piece.startswith(("$(", "`")):
                yield unknown(piece)
            else:
                yield self._parameter(piece, splits and not in_quotes, in_quotes)

    def _parameter(self, piece: str, splits: bool, in_quotes: bool) -> str:
        """`$NAME` or `${NAME...}`."""
        if not (found := _PARAMETER.fullmatch(piece[2:-1] if piece[1] == "{" else piece[1:])):
            return unknown(piece)
        counts, name, index, operator, operand = found.groups("")
        items = self._items(name, index)
        if counts:
            return str(len(items or [])) if index in ("@", "*") else unknown(piece)
        value = (_BREAK if "@" in (name, index) else " ").join(items or [])
        is_set = bool(value if operator.startswith(":") else items)
        if operator.endswith("+") or (operator.endswith(("-", "=")) and not is_set):
            is_idle = operator.endswith("+") and not is_set
            if operator.endswith("="):
                self.variables[name] = [self.value(operand)]
            return "" if is_idle else self._expand(operand, splits, in_quotes)
        if (items is None and not self.is_test) or (operand and not operator):
            return unknown(piece)
        if operator and operator[-1] not in "-=?":
            value = self._edited(value, operator, operand) if is_known(value) else unknown(piece)
        return re.sub(rf"({_OPEN}.*?{_CLOSE})|\s+", lambda at: at[1] or _BREAK, value, flags=re.S) if splits else value

    def _items(self, name: str, index: str) -> list[str] | None:
        """None for what was never set. The script's own arguments, `$@`, are none at all."""
        if name in "@*":
            return self.variables.get("@", [])
        if name.isdigit():
            return self.variables.get("@", [])[int(name) - 1 : int(name)] or None
        items = self.variables.get(name, _AS_PATHS.get(name))
        return items if items is None or index in ("@", "*") else items[int(index or 0) :][:1]

    def _edited(self, value: str, operator: str, operand: str) -> str:
        """A value in another letter case, with text replaced, or without a prefix or a suffix."""
        if operator in (",,", "^^"):
            return value.lower() if operator == ",," else value.upper()
        old, new = (self.value(part) for part in [*re.split(r"(?<!\\)/", operand, maxsplit=1), ""][:2])
        pattern = old if operator[0] == "/" else self.value(operand)
        if not is_known(pattern) or len(value) > 1000 or (operator[0] == "/" and re.search(r"^[#%]|[*?[]", old)):
            return unknown(f"{value}{operator}{operand}")
        if operator[0] == "/":
            return value.replace(old, new[:1000], -1 if operator == "//" else 1) if old else value
        cuts = range(len(value) + 1)[:: -1 if operator in ("##", "%") else 1]
        if operator[0] == "#":
            return next((value[cut:] for cut in cuts if fnmatchcase(value[:cut], pattern)), value)
        return next((value[:cut] for cut in cuts if fnmatchcase(value[cut:], pattern)), value)


def _end_of(text: str, at: int, in_quotes: bool) -> int:
    """Where the character, the escape, the quotation or the expansion that begins here ends."""
    if text[at] == "\\":
        return at + 2
    if text[at] == "`" or (text[at] == "'" and not in_quotes):
        return text.find(text[at], at + 1) + 1 or len(text)
    if not in_quotes and (found := re.compile(r"\$'(\\.|[^'\\])*'").match(text, at)):
        return found.end()
    if text[at] == "$" and (name := _NAME.match(text, at + 1)):
        return name.end()
    opening = next((each for each in ('"', "${", "$(") if text.startswith(each, at)), None)
    if not opening:
        return at + 1
    closing, depth = {'"': '"', "${": "}", "$(": ")"}[opening], 0
    at += len(opening)
    while at < len(text) and (depth or text[at] != closing):
        depth += (text[at] == "(") - (text[at] == ")") if closing == ")" else 0
        at = _end_of(text, at, closing == '"' or (in_quotes and closing == "}"))
    return at + 1
