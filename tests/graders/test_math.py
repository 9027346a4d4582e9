from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_cli.config.compose import compose
from grpo_cli.graders import builtin
from grpo_cli.graders.base import Response
from grpo_cli.graders.math.equivalence import canonical, equivalent
from grpo_cli.graders.math.extraction import final_answer
from grpo_cli.records import Problem
from grpo_cli.settings import build_part
from support.processes import TESTS
from support.tiny import read_jsonl

CASES_FILE = TESTS / "data" / "verifier-cases.jsonl"  # model-labelled, as are the cases below
CASES = read_jsonl(CASES_FILE)
CONFIG = compose()

RIGHT = [
    ("12 + 7 = 19", "19"),
    ("She pays $1,250.50 in total.", "1250.5"),
    ("The answer is 18 eggs, because 9 * 2 = 18 and 3 are left.", "18"),
    ("The answer is that she has 18 eggs.", "18"),
    ("**Answer:** -4", "-4"),
    ("Answer:\n\n$\\frac{1}{2}$", "0.5"),
    ("#### Step 1: add 3\nSo we get 7.", "7"),
    ("#### 72 clips", "72"),
    ("<answer>The total is \\boxed{9}</answer>", "9"),
    ("<answer>$x^2+1$</answer>", "1+x^2"),
    ("\\boxed{12}. This answer is correct because 3 * 4 works.", "12"),
    ("\\boxed{5} so the answer is \\boxed{5}", "5"),
    ("x is \\boxed{3}. Adding the other four gives \\boxed{7}", "7"),
    ("\\boxed{27} and \\boxed{64}", "64, 27"),
    ("\\boxed{x = 2 \\text{ or } x = -2}", "\\pm 2"),
    ("\\boxed{\\$18.00}", "18"),
    ("\\boxed{1\\,000}", "1000"),
    ("\\boxed{10,\\!000}", "10000"),
    ("\\boxed{5 \\text{ cm}^2}", "5"),
    ("\\boxed{25\\%}", "25"),
    ("\\boxed{25\\%}", "0.25"),
    ("\\boxed{2\\frac{1}{2}}", "2.5"),
    ("\\boxed{2 \\times 10^{-7}}", "0.0000002"),
    ("\\boxed{-\\frac{3}{4}}", "\\frac{-3}{4}"),
    ("\\boxed{\\frac{\\sqrt{2}}{2}}", "\\frac{1}{\\sqrt{2}}"),
    ("\\boxed{2^{10}}", "1024"),
    ("\\boxed{(0.5, 3)}", "\\left(\\frac12,3\\right)"),
    ("\\boxed{\\{2, 1\\}}", "\\{1,2\\}"),
    ("\\boxed{x \\in [1, 6)}", "[1,6)"),
    ("\\boxed{(-\\infty, 0) \\cup (1, \\infty)}", "(-\\infty,0)\\cup(1,+\\infty)"),
    ("\\boxed{y = 2x + 1}", "y = 1 + 2x"),
    ("\\boxed{\\text{Yes}}", "yes"),
    ("\\boxed{12 + 7 = 19}", "19"),
    ("\\boxed{\\begin{pmatrix} 1 \\\\ 0.5 \\end{pmatrix}}", "\\begin{pmatrix}1\\\\\\frac{1}{2}\\end{pmatrix}"),
    ("\\fbox{42}", "42"),
    ("It is \\boxed{4}. Wait, that is a mistake.\nFinal answer: 6", "6"),
    ("The answer is <<8=8>>8.\n#### 8", "8"),
    ("It is higher than not\n#### 22", "22"),
    ("Final Answer: The final answer is $\\frac{1}{2}$. I hope it is correct.", "0.5"),
    ("Final Answer: The final answer is $2\\sqrt{3}$. I hope it is correct.", "\\sqrt{12}"),
    ("The answer is 0.5.\n\n\\boxed{\\frac12}", "0.5"),
    ("Answer: x = 5\n\\boxed{5}", "5"),
    ("\\boxed{18.00}\n#### 18", "18"),
    ("\\boxed{42}\n\nLet me check that this answer is divisible by 7.", "42"),
    ("\\boxed{42} If he had 3 more, the answer would be 45.", "42"),
    ("\\boxed{\\text{The answer is } 18}", "18"),
    ("#### **Step 2: Add**\nSo the total is 7.", "7"),
    ("#### 1. total cost\nIt comes to 7.", "7"),
    ("**Final Answer:**\n\\[\n18\n\\]", "18"),
    ("The answer is:\n$$\n42\n$$", "42"),
    ("**Final Answer:** The total cost is \\$18.", "18"),
    ("Answer: Janet makes \\(18\\) dollars.", "18"),
    ("<answer>She makes 9 * 2 = 18 dollars.</answer>", "18"),
    ("<answer>The area is $\\frac{\\pi}{2}$</answer>", "\\pi/2"),
    ("Answer: 18 (9 eggs x $2)", "18"),
    ("The answer is 18 — she sells 9 eggs.", "18"),
    ("Therefore, Janet earns **$18** in 2 days.", "18"),
    ("So it is \\(10{,}000\\).", "10000"),
    ("Her score on the test is 85", "85"),
    ("If she sells all of them, she makes $18", "18"),
    ("So with 3 boxes, she could buy 12 apples.", "12"),
    ("The rope is 12m long.", "12"),
    ("The area is 24 cm^2.", "24"),
    ("So the probability is 25%.", "0.25"),
    ("\\boxed{12cm}", "12"),
    ("\\boxed{60 km/h}", "60"),
    ("\\boxed{25°C}", "25"),
    ("\\boxed{5\\,\\mathrm{m/s^2}}", "5"),
    ("\\boxed{18 \\text{元}}", "18"),
    ("\\boxed{\\boldsymbol{18}}", "18"),
    ("\\boxed{9 \\times 2 = 18}", "18"),
    ("\\boxed{(x,y)=(2,3)}", "(2,3)"),
    ("\\boxed{0.1\\pi}", "\\frac{\\pi}{10}"),
]
WRONG = [
    ("#### Part 2\nI can't solve this.", "2"),
    ("\\boxed{3}. However, it could also be 4.", "3"),
    ("\\boxed{3}, but 4 is also possible.", "3"),
    ("\\boxed{3} is wrong.", "3"),
    ("Candidates:\n- \\boxed{3}\n- \\boxed{4}\n- \\boxed{5}", "5"),
    ("1. \\boxed{3}\n2. \\boxed{5}", "5"),
    ("\\boxed{3} / \\boxed{4}", "4"),
    ("The answer cannot be 5.", "5"),
    ("5 is not the answer.", "5"),
    ("The answer is greater than 5.", "5"),
    ("The result is from 3 to 5.", "5"),
    ("\\boxed{5}. Wait, that's wrong. It should be 7.", "5"),
    ("It is 25π.", "25"),
    ("It is 3√2.", "2"),
    ("It is x + 2.", "2"),
    ("It is 3 \\times 4.", "4"),
    ("It is 4:30.", "30"),
    ("So x > 5.", "5"),
    ("It is negative 5.", "5"),
    ("It is 1e5.", "5"),
    ("\\boxed{2 xy}", "2"),
    ("\\boxed{2 \\text{ dozen}}", "2"),
    ("\\boxed{5 \\text{ Million}}", "5"),
    ("\\boxed{4:30 \\text{ a.m.}}", "4:30 \\text{ p.m.}"),
    ("\\boxed{52_9}", "52_8"),
    ("\\boxed{\\frac{1}{2004!}}", "\\frac{1}{2006!}"),
    ("\\boxed{10^{-20}}", "0.0"),
    ("\\boxed{3} or \\boxed{4}", "4"),
    ("\\boxed{3} or \\boxed{4}", "3"),
    ("\\boxed{1} \\boxed{2} \\boxed{3}", "3"),
    ("It could be \\boxed{3}. It could also be \\boxed{4}.", "4"),
    ("\\boxed{3} or maybe 4", "3"),
    ("<answer>3</answer><answer>4</answer>", "4"),
    ("The answer is 3 or 4.", "4"),
    ("The answer is 3 or 4.", "3"),
    ("The answer is either 3 or 4.", "4"),
    ("#### 3\n#### 4", "4"),
    ("1, 2, 3, 4", "4"),
    ("The answer is not 5.", "5"),
    ("It is not \\boxed{5}", "5"),
    ("<think>So 5 it is.", "5"),
    ("The answer is 5 million.", "5"),
    ("\\boxed{5 \\text{ million}}", "5"),
    ("\\boxed{12 + 7}", "19"),
    ("\\boxed{2x + 1 = 5}", "5"),
    ("\\boxed{2x}", "2"),
    ("\\boxed{2\\pi}", "2"),
    ("\\boxed{5m}", "5"),
    ("\\boxed{1 2}", "12"),
    ("\\boxed{1, 2}", "12"),
    ("\\boxed{0.333333}", "\\frac{1}{3}"),
    ("\\boxed{1.414214}", "\\sqrt{2}"),
    ("\\boxed{2^{-40}}", "2^{-41}"),
    ("\\boxed{x > 3}", "3"),
    ("\\boxed{x > 3}", "x \\geq 3"),
    ("It is \\sqrt{2}.", "2"),
    ("", "0"),
]


def grade(text, answer, reward="math", config=CONFIG, finish="stop"):
    response = Response(Problem("", answer, {}, "f", 1), text, (0,) * 128, finish, config.rollout.max_new_tokens)
    return build_part(builtin.BUILT_IN[reward], config.reward).grade(response).value


@pytest.mark.parametrize(
    ("text", "answer", "correct"),
    [(c["completion"], c["answer"], c["correct"]) for c in CASES]
    + [(*c, True) for c in RIGHT]
    + [(*c, False) for c in WRONG],
)
def test_verdict(text, answer, correct):
    assert grade(text, answer) == correct


def test_verdicts_are_the_same_in_a_thread_and_in_a_worker(grpo):
    expected = [case["correct"] for case in CASES]
    with ThreadPoolExecutor(1) as thread:
        assert list(thread.map(lambda case: grade(case["completion"], case["answer"]), CASES)) == expected
    result = grpo("eval", "--completions", CASES_FILE, "run.dir=graded", "--json").ok().json
    assert [row["correct"] for row in read_jsonl("graded/samples.jsonl")] == expected
    assert result["accuracy"] == pytest.approx(sum(expected) / len(expected))


def test_strict_needs_a_marked_answer_and_a_cut_off_number_is_none():
    strict = compose(["reward=math_strict"])
    texts = "So it is 5.", "The answer is 5.", "\\boxed{5}", "#### 5", "Answer: 5", "<answer>5</answer>"
    assert [grade(text, "5", config=strict) for text in texts] == [0, 0, 1, 1, 1, 1]
    assert [grade(text, "5", finish="length") for text in texts] == [0, 1, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("reward", "text", "answer", "expected"),
    [
        ("exact", " Paris\n", "Paris", 1),
        ("exact", "<think>Hm.</think><answer>047</answer>", "047", 1),
        ("exact", "47", "047", 0),
        ("exact", "Paris or Rome", "Paris", 0),
        ("exact", "", "Paris", 0),
        ("exact", "NYC", ["New York", "NYC"], 1),
        ("exact", "<answer>Boeing 747</answer>", "Boeing 747", 1),
        ("exact", "Answer: St. Louis", "St. Louis", 1),
        ("exact", "#### Paris", "Paris", 1),
        ("exact", "<answer>3 dogs</answer>", "3", 0),
        ("choice", "A. no\nB. no\nC. yes", "A", 0),
        ("choice", "The answer is B. Or maybe C.", "B", 0),
        ("choice", "\\boxed{\\text{(C) } 12}", "C", 1),
        ("choice", "B) Paris", "B", 1),
        ("choice", "I think the answer is (C).", "c", 1),
        ("choice", "A good guess would be hard.", "A", 0),
        ("choice", "The answer is B or C.", "B", 0),
        ("choice", "A, B, C, D", "A", 0),
        ("think_format", "<think>a</think>\n<answer>b</answer>", None, 1),
        ("think_format", "a</think><answer>b</answer>", None, 1),
        ("think_format", "<think>a</think><answer> </answer>", None, 0),
        ("think_format", "<think>a</think><answer>b</answer>" * 2, None, 0),
        ("length", "", None, -0.25),
    ],
)
def test_other_built_in_rewards(reward, text, answer, expected):
    assert grade(text, answer, reward) == expected


def test_regex_reward():
    config = compose(["reward=regex", r"reward.pattern=ID-(\d{1,3})"])
    assert [grade(text, "7", "regex", config) for text in ("ID-7", "ID-8", "ID-7 ID-8", "7")] == [1, 0, 0, 0]
    assert grade("ID-8", None, "regex", config) == 1


PIECES = [
    "\\boxed{",
    "\\boxed ",
    "}",
    "{",
    "<answer>",
    "</answer>",
    "<think>",
    "</think>",
    "#### ",
    "answer is ",
    "Answer:",
]
PIECES += [*"1,.$-/ \n*(\\", "000", " or ", "\\frac", "\\text{", "a ", "\\("]


@settings(max_examples=300, deadline=3000)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=8), st.sampled_from([1, 3, 3000]))
def test_extraction_ends_soon_on_any_text(pieces, repeats):
    found = final_answer("".join(pieces) * repeats)
    assert found is None or (found.text and isinstance(canonical(found.text), str))


@given(st.fractions(), st.fractions())
def test_rationals_compare_exactly(a, b):
    assert equivalent(f"\\frac{{{a.numerator * 3}}}{{{a.denominator * 3}}}", str(a))
    assert equivalent(str(a), str(b)) == (a == b)
