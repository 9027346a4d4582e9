"""Lists the commands that a shell script would run, with their arguments expanded, and runs none of them.

tree-sitter parses the script. A branch is followed where the script's own variables decide it. Where they do not, all
branches are read, and a variable on which they disagree is not known.
"""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from grpo_cli.errors import UsageError
from grpo_cli.importing.arithmetic import calculate
from grpo_cli.importing.shell_words import Expander, Variables, as_written, is_known, unknown
from grpo_cli.importing.source import MOST_CHARACTERS
from grpo_cli.redaction import learn_setting

_MOST_STATEMENTS, _MOST_DEPTH = 20_000, 20
_QUOTED = "comment", "string", "string_content", "raw_string", "ansi_c_string", "heredoc_body", "heredoc_content"
_COMPARISONS = {"-eq": ast.Eq, "-ne": ast.NotEq, "-lt": ast.Lt, "-le": ast.LtE, "-gt": ast.Gt, "-ge": ast.GtE}
Truth = bool | None  # None where only running the script would tell


@dataclass(frozen=True)
class Command:
    line: int
    words: list[str]


def commands_of(script: str, origin: str) -> list[Command]:
    reader = _Reader(origin)
    reader.read(script)
    return reader.commands


def _text(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


def _words_of(nodes: Sequence[Node]) -> list[str]:
    """The text of each word. The grammar cuts a few words in two, which then touch."""
    words: list[str] = []
    for before, node in zip([None, *nodes], nodes, strict=False):
        if before and before.end_byte == node.start_byte:
            words[-1] += _text(node)
        elif node.type != "comment":
            words.append(_text(node))
    return words


def _first_fault(node: Node) -> Node | None:
    """The grammar is too strict within `${...}`, which we expand from its text."""
    if node.is_error or node.is_missing:
        return node
    inner = [child for child in node.children if child.has_error and child.type != "expansion"]
    return next(filter(None, map(_first_fault, inner)), None)


class _Reader:
    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.commands: list[Command] = []
        self.variables: Variables = {}
        self.functions: dict[str, Node] = {}
        self.statements = self.depth = 0
        self.has_left = False  # by `exit` or `return`, in the branch that is being read

    def read(self, script: str) -> None:
        script = re.sub(r"(\\\s*)?\Z", "\n", script.rstrip(), count=1)  # bash lets a last line end in a backslash
        encoded = script.encode(errors="replace")
        root = Parser(Language(tree_sitter_bash.language())).parse(encoded).root_node
        if (fault := _first_fault(root)) and not self.depth:
            raise UsageError(
                f"{self.origin}, line {fault.start_point.row + 1} cannot be read as bash. Look for an open quote or "
                "bracket, or save the training command and its variables in a file of their own."
            )
        for space in re.finditer("\xa0".encode(), encoded):
            if (around := root.descendant_for_byte_range(*space.span())) and around.type not in _QUOTED:
                line = encoded.count(b"\n", 0, space.start()) + 1
                raise UsageError(
                    f"{self.origin}, line {line} has a no-break space, as text from a web page may. "
                    "Bash does not split words there, so replace it with a plain space."
                )
        for node in [] if fault else root.named_children:
            self.has_left = False  # a script may refuse to start without arguments, and still says what it would run
            self._run(node)

    def _block(self, nodes: Sequence[Node]) -> Truth:
        truth: Truth = True
        for node in nodes:
            if node.is_named and node.type != "comment" and not self.has_left:
                truth = self._run(node)
        return truth

    def _run(self, node: Node) -> Truth:
        """Takes a statement's effect on the variables, and gives its exit status as a truth value."""
        self.statements += 1
        if self.statements > _MOST_STATEMENTS or self.depth > _MOST_DEPTH:
            raise UsageError(
                f"{self.origin}, line {node.start_point.row + 1} repeats too often to be read. "
                "Save the training command and its variables in a file of their own."
            )
        children = node.children
        match node.type:
            case "variable_assignment":
                self._assign(node)
            case "command":
                return self._command(node, [])
            case "redirected_statement" if children[0].type == "command":
                later = [each for child in children[1:] for each in child.children_by_field_name("destination")[1:]]
                return self._command(children[0], later)
            case "unset_command":
                for name in node.named_children:
                    self.variables[_text(name)] = []
            case "function_definition":
                self.functions[_text(node.child_by_field_name("name"))] = children[-1]
            case "test_command":
                return self._test(children[1])
            case "compound_statement" if children[0].type == "((":
                result = Expander(self.variables).arithmetic(_text(node)[2:-2])
                for name in re.findall(r"(\w+)\s*(?:\+\+|--|[-+*/]?=(?!=))", _text(node)):
                    self.variables[name] = [result]
                return result != "0" if is_known(result) else None
            case "negated_command":
                truth = self._run(children[1])
                return None if truth is None else not truth
            case "list":
                return self._list(node)
            case "if_statement":
                self._if(children)
            case "case_statement":
                self._case(node)
            case "for_statement":
                for word in self._expanded(node.children_by_field_name("value")):
                    self.variables[_text(node.child_by_field_name("variable"))] = [word]
                    self._block(children[-1:])
            case "while_statement" | "c_style_for_statement":
                self._either([[], children[-1:]], "a loop")
            case "pipeline" | "redirected_statement":
                self._block(children)
                return None
            case "compound_statement" | "subshell" | "do_group" | "declaration_command" | "variable_assignments":
                return self._block(children)
        return True

    def _expanded(self, nodes: Sequence[Node]) -> list[str]:
        words: list[str] = []
        for text in _words_of(nodes):
            words += Expander(self.variables).words(text)
            if sum(map(len, words)) + len(words) > 10 * MOST_CHARACTERS:
                return [unknown(text)]
        return words

    def _assign(self, node: Node) -> None:
        target, _, text = _text(node).partition("=")
        name, value = target.removesuffix("+"), node.child_by_field_name("value")
        before = self.variables.get(name, []) if target.endswith("+") else []
        if "[" in name:
            name, items = name.partition("[")[0], [unknown(_text(node))]
        elif value and value.type == "array":
            items = before + self._expanded(value.children[1:-1])
        else:
            items = ["".join(before[:1]) + Expander(self.variables).value(text), *before[1:]]
            learn_setting(name, None, items[0][:1000] if is_known(items[0]) else "")
        is_huge = sum(map(len, items)) + len(items) > MOST_CHARACTERS
        self.variables[name] = [unknown(f"${name}")] if is_huge else items

    def _command(self, node: Node, later: list[Node]) -> Truth:
        words = self._expanded([each for each in node.children if each.type != "variable_assignment"] + later)
        name = words[0] if words else ":"
        if name in ("exit", "return"):
            self.has_left = True
        elif name == "shift":
            self.variables["@"] = self.variables.get("@", [])[1:]
        elif name == "read":
            self.variables |= {word: [unknown(f"${word}")] for word in words[1:]}
        elif name in self.functions:
            outer, self.variables["@"] = self.variables.get("@", []), words[1:]
            self.depth += 1
            self._run(self.functions[name])
            self.depth -= 1
            self.variables["@"], self.has_left = outer, False
        elif name == "eval" or ("-c" in words[:-1] and words[words.index("-c") - 1].endswith("sh")):
            self.depth += 1
            self.read(" ".join(words[1:]) if name == "eval" else words[words.index("-c") + 1])
            self.depth -= 1
        elif words:
            self.commands.append(Command(node.start_point.row + 1, words))
        return {"true": True, ":": True, "false": False}.get(name)

    def _list(self, node: Node) -> Truth:
        left, operator, right = (each for each in node.children if each.type != "comment")
        goes_on, first = operator.type == "&&", self._run(left)
        if first is not None:
            return self._run(right) if first == goes_on else first
        if right.type == "test_command":
            return None if self._run(right) in (None, goes_on) else not goes_on
        if goes_on and left.type != "test_command" and "[" not in _text(left):  # `cd DIR && ...` is meant to succeed
            self._run(right)
        else:
            self._either([[], [right]], _text(left))
        return None

    def _if(self, children: Sequence[Node]) -> None:
        """Reads an `if`, or an `elif` with the clauses after it."""
        if children and children[0].type.endswith("_clause"):
            children = [*children[0].children, *children[1:]]
        kinds = [each.type for each in children]
        if "then" not in kinds:
            self._block(children)
            return
        start = kinds.index("then")
        end = next((at for at, kind in enumerate(kinds) if kind.endswith("_clause")), len(kinds))
        truth = self._block(children[:start])
        if truth is None:
            self._either([children[start:end], children[end:]], " ".join(map(_text, children[1:start])).rstrip(" ;"))
        else:
            self._if(children[start:end][1:] if truth else children[end:])

    def _case(self, node: Node) -> None:
        expander, subject = Expander(self.variables, is_test=True), _text(node.child_by_field_name("value"))
        value, branches = expander.value(subject), list[Sequence[Node]]()
        for item in (each for each in node.children if each.type == "case_item"):
            patterns = item.children_by_field_name("value")
            body = [each for each in item.children if each not in patterns]
            if not is_known(value):
                branches.append(body)
            elif any(fnmatchcase(value, expander.value(_text(pattern))) for pattern in patterns):
                self._block(body)
                return
        self._either(branches, subject)

    def _either(self, branches: Sequence[Sequence[Node]], condition: str) -> None:
        """Reads each branch, and keeps what those that go on agree on."""
        before, outcomes = self.variables, []
        for branch in branches:
            self.variables = dict(before)
            self._if(branch[1:] if branch and branch[0].type == "then" else branch)
            outcomes += [] if self.has_left else [self.variables]
            self.has_left = False
        self.variables = dict(before)
        for name in {name for outcome in outcomes for name in outcome}:
            self.variables[name] = _merged([outcome.get(name, []) for outcome in outcomes], condition)

    def _test(self, node: Node) -> Truth:
        """The expression within `[ ]` or `[[ ]]`."""
        expander, parts = Expander(self.variables, is_test=True), node.children
        if node.type == "parenthesized_expression":
            return self._test(parts[1])
        if node.type == "unary_expression" and _text(parts[0]) in ("!", "-z", "-n"):
            truth = self._test(parts[1])
            return truth if truth is None or _text(parts[0]) == "-n" else not truth
        if node.type != "binary_expression" or len(parts) != 3:
            value = expander.value(_text(node))
            return bool(value) if is_known(value) and not node.type.endswith("_expression") else None
        operator = _text(parts[1])
        if operator in ("&&", "-a", "||", "-o"):
            decisive, truths = operator in ("||", "-o"), [self._test(parts[0]), self._test(parts[2])]
            return decisive if decisive in truths else None if None in truths else not decisive
        left, right = expander.value(_text(parts[0])), expander.value(_text(parts[2]))
        if not is_known(left + right) or parts[0].type.endswith("_expression"):
            return None
        if operator in ("=", "==", "!="):
            return (left == right or fnmatchcase(left, right)) != (operator == "!=")
        if operator in _COMPARISONS and all(re.fullmatch(r"-?\d{1,18}", each) for each in (left, right)):
            return calculate(_COMPARISONS[operator](), int(left), int(right))
        return None


def _merged(outcomes: list[list[str]], condition: str) -> list[str]:
    """A variable after branches of which any may have run. In a list of overrides, the common ones stay known."""
    if all(each == outcomes[0] for each in outcomes):
        return outcomes[0]
    items = list(dict.fromkeys(item for outcome in outcomes for item in outcome))
    if max(map(len, outcomes)) == 1 and not any("=" in item for item in items):
        return [unknown(f"{' or '.join(map(as_written, items))}, depending on {condition}")]
    common = set(items).intersection(*outcomes)
    return [item if item in common else item + unknown(f", depending on {condition}") for item in items]
