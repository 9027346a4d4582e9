"""Tells an answer from a calculation that the response has left undone, such as the question's own sum.

Such a calculation equals the reference, so a policy would learn to copy it out of the question and never work it out.
"""

import re
from collections import Counter
from fractions import Fraction

from grpo_cli.rewards.math.spelling import normalise, rational

_QUESTION_CHARACTERS = 2000  # at its end
_NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?"
_OPERAND = re.compile(rf"{_NUMBER}|(?<![\\A-Za-z])[A-Za-z](?![A-Za-z])")
_BASIC = r"(?:[-+*/:]|\\times|\\cdot|\\div)"
_HIGHER = r"[\^!]|\\(?:sqrt|binom|choose|log|ln|sin|cos|tan|gcd|lcm|operatorname|sum|prod|int|lim|[bp]?mod)"
_OPERATION = re.compile(rf"(?<=[\w)}}\]|!]) ?{_BASIC}|\\frac|{_HIGHER}|[\d)] ?\(")
# Two numbers and an operator, where neither number belongs to a power, a factorial or a function.
_PLAIN_ARITHMETIC = re.compile(rf"(?<![\^_\w.]){_NUMBER}(?:[-+*]|\\times|\\cdot|\\div)-?{_NUMBER}(?![\^!\d.])")
_IN_WORDS = {
    r"plus": "+",
    r"minus": "-",
    r"times|multiplied by|(?<=\d )x(?= \d)": "*",
    r"divided by|over": "/",
    r"squared": "^2",
    r"cubed": "^3",
    r"(?:raised )?to the(?: power(?: of)?)?(?= \d)": "^",
    r"factorial(?: of)?": "!",
    r"(?:square|cube) root of": r"\\sqrt ",
    r"choose": r"\\choose ",
}
_NOT_MATHS = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2,}|\b[aAI] (?=[a-z]{2})|[=?;\n<>]|[.,:](?!\d)")


def is_unevaluated(answer: str, gold: str, question: str) -> bool:
    """Whether a normalised answer, which is not spelt as the reference is, leaves the work undone.

    It does if it is a calculation that the question writes out. Where the reference is a number, it also does if it
    has such a calculation inside it, is plain arithmetic, or combines two of the question's numbers.
    """
    if not _OPERATION.search(answer):
        return False
    operands, question = _operands(answer), question[-_QUESTION_CHARACTERS:]
    calculations = _calculations(question)
    gold_number = rational(gold)
    if gold_number is None:
        return operands in calculations and operands != _operands(gold)
    if rational(answer) is not None and gold_number.denominator > 1:  # a fraction may be the result itself
        return operands in calculations and operands != _operands(gold)
    if any(calculation <= operands for calculation in calculations):
        return True
    has_basic = re.search(rf"(?<=.){_BASIC}|\\frac", answer)
    if has_basic and (operands & _operands(normalise(question))).total() >= 2:
        return True
    return rational(answer) is None and _has_plain_arithmetic(answer)


def _has_plain_arithmetic(answer: str) -> bool:
    if not re.search(_HIGHER, answer):
        return True
    text = re.sub(r"\^\{?1\}?(?![\d.])", "", answer.replace(" ", ""))
    while (shorter := re.sub(rf"[({{\[|]({_NUMBER})[)}}\]|]", r"\1", text)) != text:
        text = shorter
    return bool(_PLAIN_ARITHMETIC.search(text))


def _operands(text: str) -> Counter[Fraction | str]:
    """The numbers and variables of an expression."""
    found = _OPERAND.findall(text)
    return Counter(Fraction(each.replace(",", "")) if each[0].isdigit() else each for each in found if len(each) < 99)


def _calculations(question: str) -> list[Counter[Fraction | str]]:
    """The operands of each calculation that the question writes out, in symbols or in words."""
    text = normalise(question)
    for words, symbol in _IN_WORDS.items():
        text = re.sub(rf"\b(?:{words})\b", symbol, text)
    runs = (_operands(run) for run in _NOT_MATHS.split(text) if _OPERATION.search(run))
    return [operands for operands in runs if operands]
