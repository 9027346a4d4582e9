"""Tells an answer from a calculation that the response has left undone, such as the question's own sum.

Such a calculation equals the reference, so a policy would learn to copy it out of the question and never work it out.
"""

import re
from collections import Counter
from fractions import Fraction

from grpo_cli.graders.math import symbolic
from grpo_cli.graders.math.spelling import MAX_ANSWER_CHARACTERS, normalise, rational

_QUESTION_CHARACTERS = 2000  # at its end
_NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?"
_OPERAND = re.compile(rf"{_NUMBER}|(?<![\\A-Za-z])[A-Za-z](?![A-Za-z])")
_BASIC = r"(?:[-+*/:]|\\times|\\cdot|\\div)"
_HIGHER = r"[\^!]|\\(?:sqrt|binom|choose|log|ln|sin|cos|tan|gcd|lcm|operatorname|sum|prod|int|lim|[bp]?mod)"
_OPERATION = re.compile(rf"(?<=[\w)}}\]|!]) ?{_BASIC}|\\frac|{_HIGHER}|[\d)] ?\(")
# Two numbers and an operator, where neither number belongs to a power, a factorial or a function.
_PLAIN_ARITHMETIC = re.compile(rf"(?<![\^_\w.]){_NUMBER}(?:[-+*]|\\times|\\cdot|\\div)-?{_NUMBER}(?![\^!\d.])")
_SCIENTIFIC = re.compile(r"-?\d(?:\.\d+)? ?\\(?:times|cdot) ?10\^\{?-?\d+\}?")
_IN_WORDS = {
    r"[Dd]ivide (\S+) by": r"\1 /",
    r"[Mm]ultiply (\S+) by": r"\1 *",
    r"(?:quotient|ratio) of (\S+) (?:and|to)": r"\1 /",
    r"(?<!root )square of (\d+)": r"\1^2",
    r"cube of (\d+)": r"\1^3",
    r"is (?=divided|multiplied|raised)": "",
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

    It does if it has inside it the calculation that the question writes out. Where the reference is a number, it also
    does if it is plain arithmetic, or combines two of the question's numbers.
    """
    if not _OPERATION.search(answer):
        return False
    operands, question = _operands(answer), question[-_QUESTION_CHARACTERS:]
    calculations = _calculations(question)
    is_repeated = operands in calculations.values() and operands != _operands(gold)
    gold_number = rational(gold)
    if gold_number is None:
        return is_repeated or any(_dresses_up(answer, gold, written) for written in calculations)
    # A fraction, or a number in scientific notation, may be the result itself.
    if rational(answer) is not None and (gold_number.denominator > 1 or _SCIENTIFIC.fullmatch(answer)):
        return is_repeated
    if any(calculation <= operands for calculation in calculations.values()):
        return True
    has_basic = re.search(rf"(?<=.){_BASIC}|\\frac|\\(?:gcd|lcm|[bp]?mod|operatorname)", answer)
    if has_basic and (operands & _operands(normalise(question))).total() >= 2:
        return True
    return rational(answer) is None and _has_plain_arithmetic(answer)


def _dresses_up(answer: str, gold: str, calculation: str) -> bool:
    """Whether the question asks for this calculation, and the answer still has it inside, as by adding 0 to it."""
    bare_answer, bare_gold, bare = (re.sub(r"[\s(){}\[\]]", "", text) for text in (answer, gold, calculation))
    has_its_operands = _operands(calculation) <= _operands(answer) and not _operands(calculation) <= _operands(gold)
    is_inside = has_its_operands or (bare in bare_answer and bare not in bare_gold)
    return is_inside and len(calculation) <= MAX_ANSWER_CHARACTERS and symbolic.are_equal(calculation, gold)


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


def _calculations(question: str) -> dict[str, Counter[Fraction | str]]:
    """Each calculation that the question writes out, in symbols or in words, with its operands."""
    text = normalise(question)
    for words, symbol in _IN_WORDS.items():
        text = re.sub(rf"\b(?:{words})\b", symbol, text)
    return {run.strip(): _operands(run) for run in _NOT_MATHS.split(text) if _OPERATION.search(run) and _operands(run)}
