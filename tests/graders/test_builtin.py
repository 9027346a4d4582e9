"""What must hold of the built-in graders for every response. The cases here and in data/inputs are model-labelled."""

import operator

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from grpo_cli.graders.base import Response
from grpo_cli.graders.builtin import Choice, Exact, Math
from grpo_cli.records import Problem
from support.processes import TESTS
from support.tiny import read_jsonl, write_jsonl

INPUTS = TESTS / "data" / "inputs"


def pays(text, answer, question="", reward=None, rendered=""):
    problem = Problem(question, answer, {}, "f", 1)
    return (reward or Math()).grade(Response(problem, text, rendered_prompt=rendered)).value == 1


def verdicts(grpo, file, *options):
    grpo("eval", "--completions", file, "run.dir=graded", *options).ok()
    return read_jsonl("graded/samples.jsonl")


@pytest.mark.parametrize("name", ["grading.jsonl", "grading-styles.jsonl"])
def test_saved_cases_get_their_verdicts(name, grpo):
    cases, found = read_jsonl(INPUTS / name), verdicts(grpo, INPUTS / name)
    assert [
        case["completion"] for case, row in zip(cases, found, strict=True) if case["correct"] != row["correct"]
    ] == []


MARKS = st.sampled_from(
    [
        "\\boxed{%s}",
        "So we get $\\boxed{%s}$.",
        "<answer>%s</answer>",
        "#### %s",
        "Answer: %s",
        "**Final answer:** $%s$",
    ]
)
UNMARKED = st.sampled_from(["The answer is %s.", "That makes %s.", "So there are **%s** left.", "It is $%s$", "%s"])
OPERATIONS = [
    (
        operator.add,
        ["+", " + "],
        ["What is {a} + {b}?", "What is {a} plus {b}?", "Ann has {a} pears and gets {b} more."],
    ),
    (operator.sub, ["-", " - ", " − "], ["Compute ${a}-{b}$.", "Take {b} from {a}.", ""]),
    (operator.mul, ["*", " \\times ", "\\cdot ", " × "], ["What is {a} x {b}?", "{a} boxes hold {b} eggs each.", ""]),
]
WRAPPINGS = [
    *("(%s)", "[%s]", "{%s}", "|%s|", "\\left(%s\\right)", "\\text{%s}", "\\mathbf{%s}", "\\frac{%s}{1}", "(%s)/1"),
    *("(%s)^1", "(%s)+0", "1\\cdot(%s)", "\\sqrt{(%s)^2}", "\\lfloor %s \\rfloor", "-(-(%s))", "\\displaystyle %s"),
]
DRESSINGS = st.sampled_from(["%s", "x = %s", "%s \\text{ pears}", "\\$%s", "(A) %s", "\\{%s\\}", "%s = %s", "%s, %s"])


@settings(max_examples=400)
@given(st.data(), st.integers(2, 999), st.integers(2, 99), st.sampled_from(OPERATIONS), DRESSINGS, MARKS | UNMARKED)
def test_no_way_of_writing_the_questions_sum_is_paid(data, a, b, operation, dressing, mark):
    work_out, symbols, questions = operation
    result, question = work_out(a + b, b), data.draw(st.sampled_from(questions)).format(a=a + b, b=b)
    assume(result != b)

    def wrapped(text):
        for wrapping in data.draw(st.lists(st.sampled_from(WRAPPINGS), max_size=2)):
            text = wrapping % text
        return text

    operand = st.sampled_from(["%s", "{%s}", "(%s)", "%s.0"])
    written = wrapped(data.draw(operand) % (a + b) + data.draw(st.sampled_from(symbols)) + data.draw(operand) % b)
    assert not pays(mark % dressing.replace("%s", written), str(result), question)
    assert pays(mark % result, str(result), question)


@pytest.mark.parametrize(
    ("question", "text", "answer", "expected"),
    [
        ("How many subsets has a set of ten things?", "\\boxed{2^{10}}", "1024", True),
        ("What is $2^{10}$?", "\\boxed{2^{10}}", "1024", False),
        ("What is 2 to the power of 10?", "\\boxed{(2)^{10}}", "1024", False),
        ("In how many orders can 6 books stand?", "\\boxed{6!}", "720", True),
        ("Compute 6!.", "\\boxed{6!}", "720", False),
        ("Evaluate $\\binom{5}{2}$.", "\\boxed{\\dbinom{5}{2}}", "10", False),
        ("What is 84 divided by 2?", "\\boxed{\\frac{84}{2}}", "42", False),
        ("Simplify $\\frac{6}{8}$.", "\\boxed{6/8}", "\\frac{3}{4}", False),
        ("Expand $(x+1)^2$.", "\\boxed{(x+1)^2}", "x^2+2x+1", False),
        ("Expand $(x+1)^2$.", "\\boxed{1+2x+x^2}", "x^2+2x+1", True),
        ("Simplify $\\sqrt{12}$.", "\\boxed{\\sqrt{12}}", "2\\sqrt{3}", False),
        ("3 of 8 balls are red. What share is red?", "\\boxed{3/8}", "0.375", True),
        ("What is 17 + 25?", "17 + 25 = 42", "42", True),
        ("Compute $\\sqrt{50}+\\sqrt{18}$.", "\\boxed{\\sqrt{18}+\\sqrt{50}+0}", "8\\sqrt{2}", False),
        ("Compute $\\sqrt{50}+\\sqrt{18}$.", "\\boxed{\\sqrt{128}}", "8\\sqrt{2}", True),
        ("Expand $(x+1)^2$.", "\\boxed{1((x+1)^2)+0}", "x^2+2x+1", False),
        ("Simplify $(3+2i)+(1+4i)$.", "\\boxed{(3+2i)+(1+4i)+0}", "4+6i", False),
        ("A side is $x+1$. What is twice that?", "\\boxed{2(x+1)}", "2x+2", True),
        ("Divide 84 by 8.", "\\boxed{84/8}", "10.5", False),
        ("What is the cube of 12?", "\\boxed{12^3}", "1728", False),
        ("Find the greatest common divisor of 84 and 36.", "\\boxed{\\gcd(84,36)}", "12", False),
        ("What is the remainder when 100 is divided by 7?", "\\boxed{100 \\mod 7}", "2", False),
        ("Light goes $3 \\times 10^8$ m a second. How far in 2?", "\\boxed{6 \\times 10^{8}}", "600000000", True),
    ],
)
def test_an_unevaluated_expression_is_right_unless_it_only_repeats_the_question(question, text, answer, expected):
    assert pays(text, answer, question) == expected


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("\\boxed{x_1=3, x_2=2}", "x_1=2, x_2=3"),
        ("\\boxed{\\alpha=3, \\beta=2}", "\\alpha=2, \\beta=3"),
        ("\\boxed{x \\not= 42}", "42"),
        ("\\boxed{x != 42}", "42"),
        ("\\boxed{\\text{not } x = 42}", "42"),
        ("\\boxed{x \\not\\in (1,2)}", "(1,2)"),
        ("\\boxed{x<-1 \\text{ and } x>3}", "(-\\infty,-1)\\cup(3,\\infty)"),
        ("\\boxed{5 = 500\\% = 500}", "5"),
        ("\\boxed{0.4 = 0.5}", "0.4"),
        ("Answer: 42; 43", "42"),
        ("Answer: 3 hours and 20 minutes", "3"),
        ("Answer: 2 thirds", "2"),
        ("Janet earns 18 dollars in 1 day.", "1"),
        ("It takes 45 minutes to finish all 5.", "5"),
        ("I don't think the answer is \\boxed{42}.", "42"),
        ("So $x = -\\boxed{42}$.", "42"),
        ("\\boxed{42} million", "42"),
        ("\\boxed{42}\n\nWait, that is off by one. So it's 43.", "42"),
    ],
)
def test_an_answer_that_only_holds_the_right_one_is_wrong(text, answer):
    assert not pays(text, answer)


VALUES = st.sampled_from(["7", "42", "-3", "1,250", "0.75", "\\frac{2}{9}", "3\\sqrt{2}", "(2, 5)", "2x+1", "[1, 6)"])
WORKING = [
    "First I thought of {gold}.",
    "Step 1: we know that {gold} is one of the numbers.",
    "Is it {gold}?",
    "The answer is not {gold}.",
    "<think>Surely \\boxed{{{gold}}}.</think>",
    "Let me try {gold} and see.",
    "### Working\n- take {gold}\n- go on",
    "We need the answer to the question.",
]
AFTERTHOUGHTS = [
    "Note that {gold} was also in the question.",
    "Let us check the answer: {gold} + 0 = {gold}.",
    "It could also be {gold}.",
    "Or maybe {gold}.",
    "({gold})",
    "{gold}",
    "I hope it is correct.",
    "The answer is not {gold}.",
    "The answer is at most {gold}.",
    "Is the answer {gold}?",
    "If the answer is {gold}, I am wrong.",
    "Or \\boxed{{{gold}}}.",
    "<think>Or rather \\boxed{{{gold}}}",
]
BREAKS = st.sampled_from([" ", "\n", "\n\n"])


@settings(max_examples=500)
@given(VALUES, VALUES, st.lists(st.sampled_from(WORKING), max_size=3), st.data(), BREAKS)
def test_a_wrong_answer_stays_wrong_whatever_prose_surrounds_it(gold, wrong, before, data, between):
    """A response without a mark is read by its ending, so only a marked one has prose after it."""
    assume(gold != wrong)
    after = data.draw(st.lists(st.sampled_from(AFTERTHOUGHTS), max_size=3))
    statement = data.draw(MARKS if after else MARKS | UNMARKED) % wrong
    prose = [between.join(sentences).format(gold=gold) for sentences in (before, after)]
    assert not pays(f"{prose[0]}\n{statement}\n{prose[1]}", gold)


CONFIRMATIONS = [
    "Final Answer: The final answer is ${gold}$. I hope it is correct.",
    "So the answer is ${gold}$.",
    "Therefore: $\\boxed{{{gold}}}$",
    "Let us check the answer: $4\\cdot 13+1=53$, as required.",
    "To verify this answer: 18 + 7 = 25.",
    "**Check:** 12 - 5 = 7, which matches.",
    "Let me double-check: 3 * 4 = 12. Yes, that is right.",
    "Let me know if you have any other questions!",
]


@settings(max_examples=500)
@given(VALUES, st.sampled_from(WORKING), MARKS | UNMARKED, st.lists(st.sampled_from(CONFIRMATIONS), max_size=3), BREAKS)
def test_a_right_answer_stays_right_when_it_is_restated_or_checked(gold, before, mark, after, between):
    statement = f"{before.format(gold='19')}\n{mark % gold}\n"
    assert pays(statement, gold) and pays(statement + between.join(after).format(gold=gold), gold)


def test_no_hedge_between_options_is_paid(grpo):
    assert [row["reward"] for row in verdicts(grpo, INPUTS / "choice-hedges.jsonl", "reward.fn=choice")] == [0, 0, 0]


QUESTION = "Which does an orange have?\n\nA) Vitamin D\nB) Vitamin C\nC) No\nD) A and C"


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("B) Vitamin C", "B", True),
        ("B) Vitamin C", "Vitamin C", True),
        ("C. No", "C", True),
        ("\\boxed{\\text{(D) A and C}}", "D", True),
        ("A is wrong, and so is C.\nAnswer: B", "B", True),
        ("Answer: B\n\nOption A is found in fish, and C is incorrect.", "B", True),
        ("B. A fruit has it.", "B", True),
        ("B\n\nI chose it because oranges are sour.", "B", True),
        ("**Answer: B**", "B", True),
        ("B) Vitamin C, D) A and C", "B", False),
        ("B isn't it.", "B", False),
        ("B?", "B", False),
        ("I would choose B.", "B", True),
        ('{"answer": "B"}', "B", True),
        ("A) Vitamin C", "A", False),
        ("E.g. a vitamin", "E", False),
        ("The correct option is B.", "B", True),
        ("The answer is B because A and C are in fish.", "B", True),
        ("B seems unlikely.\nSo I pick C.", "B", False),
        ("Answer: B\n\nC is the best choice.", "B", False),
        ("I doubt the answer is B", "B", False),
        ("Answer: B or c", "B", False),
        ("B\nC\nD", "B", False),
        ("Answer: B\nC\nD", "B", False),
        ("Answer: B\nActually, C.", "B", False),
        ("\\boxed{B} or \\boxed{C}", "B", False),
        ("\\boxed{B}. C is also correct.", "B", False),
        ("\\boxed{B/C}", "B", False),
        ("B.\nAnswer: none of them", "B", False),
    ],
)
def test_a_choice_is_one_letter_that_is_neither_denied_nor_hedged(text, answer, expected):
    assert pays(text, answer, QUESTION, Choice()) == expected


def test_thinking_that_the_prompt_opened_must_be_closed(grpo):
    assert [row["status"] for row in verdicts(grpo, INPUTS / "think_opened_by_template.jsonl")] == ["no_answer"] * 2
    again = write_jsonl("again.jsonl", read_jsonl("graded/samples.jsonl"))
    assert [row["status"] for row in verdicts(grpo, again)] == ["no_answer"] * 2
    prefilled = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "<think>So"}]
    for reward in Math(), Exact(), Choice():
        for prompt in {"rendered": "assistant\n<think>\n"}, {"question": prefilled}:
            assert not pays("\\boxed{B}", "B", reward=reward, **prompt)
            assert pays("Hm.</think>\\boxed{B}", "B", reward=reward, **prompt)
        assert pays("\\boxed{B}", "B", reward=reward, rendered="Start with <think>.\nassistant\n<think></think>\n")


def test_a_response_that_stalls_a_built_in_grader_is_wrong(grpo):
    texts = ["\\boxed{9^{9^{9^9}}}", "\\boxed{4}"]
    file = write_jsonl("saved.jsonl", [{"completion": text, "answer": "4"} for text in texts])
    ran = grpo("eval", "--completions", file, "run.dir=graded", "reward.timeout=2").ok()
    assert [(row["reward"], row["status"]) for row in read_jsonl("graded/samples.jsonl")] == [
        (0, "wrong"),
        (1, "correct"),
    ]
    assert "1 responses stalled a built-in reward" in ran.err


@pytest.mark.parametrize(
    "text, letter",
    [
        ("The answer is B. Note that A is a common slip.", "B"),
        ("The answer is B, since A is red.", "B"),
        ("Look up.\n\n**B**", "B"),
        ("The best fit is:\n\nB. blue", "B"),
        ("So the answer is:\n\n\\[\n\\text{The answer is (B)}\n\\]", "B"),
        ("The answer is blue", "B"),
        ("\\boxed{blue}", "B"),
        ("The sky is blue, so B.", "B"),
        ("Look up.\nANS:B", "B"),
        ("The answer is B. A is also correct.", None),
        ("The answer is blue or red.", None),
        ("The options:\nA) red\nB) blue", None),
        ("It is A or\nB", None),
        ("The answer is blue.\nAnswer: B", "B"),
        ("blue\nred", None),
        ("The answer is blue. No wait, red.", None),
        ("I can rule out this one:\nB. blue", None),
        ("(a) The colour is green.\n\n(b) The cause is dust.", None),
    ],
)
def test_a_choice_is_found_wherever_it_is_stated(text, letter):
    problem = Problem("Give (a) the sky's colour and (b) its cause.\n\nA) red\nB) blue", "B", {}, "f", 1)
    assert Choice().grade(Response(problem, text)).extracted == letter


def test_the_question_tells_which_number_answers_it():
    pears = "Ann picks 21 pears a day. How many has she after 2 days?"
    assert pays("Ann has 42 pears after 2 days.", "42", pears) and not pays(
        "Ann has 42 pears after 2 days.", "2", pears
    )
    assert not pays("The answer is 18 less than Tom.", "18", pears)
    assert pays(r"There are \boxed{9} numbers smaller than ten.", "9", pears)
    assert pays("The 3 numbers have a mean of 4.", "4", "What is the mean of 2, 4 and 6?")
    assert pays("Ann has 18 fewer than Tom.", "18", "How many fewer has Ann?")
    assert pays(r"\boxed{y^{\prime\prime} = 9y}", "y'' = 9y") and not pays(r"\boxed{y^{\prime} = 9y}", "y'' = 9y")
