"""Finds the program in a response."""

import ast
import builtins
import re

from grpo_cli.graders.code.cases import DEFINED, Streams, Tests, parsed

# Code within a line, which is skipped; or a block, with the indent of its fence, its label and its closing fence.
_FENCED = re.compile(r"```[^\n`]+```|(^[ \t]+)?```[ \t]*([\w+-]*)[ \t]*\r?\n(.*?)(```|\Z)", re.MULTILINE | re.DOTALL)
_READS_INPUT = re.compile(r"\binput\b|\bstdin\b|\bopen\(0")
# LeetCode's starter code uses these without importing them.
_USUAL_IMPORTS = """from math import *
from operator import add, and_, iand, ior, itemgetter, ixor, mul, neg, or_, sub, xor
from string import ascii_letters, ascii_lowercase, ascii_uppercase, digits
from typing import *
from bisect import *
from collections import *
from copy import deepcopy
from functools import *
from heapq import *
from itertools import *
from builtins import pow
import bisect, collections, copy, fractions, functools, heapq, itertools, math, operator, random, re, string, sys
sys.setrecursionlimit(50_000)
"""


def program_in(text: str, tests: Tests) -> str:
    """The last block of Python that defines what the tests call, or that reads their input; or else the last."""
    blocks, scripts = _python_blocks(text), [each for each in tests.cases if not isinstance(each, Streams)]
    called = set(tests.targets) or set(re.findall(r"(?<![\w.])(\w+)\(", "\n".join(scripts)))
    if scripts:
        defining = [each for each in blocks if DEFINED.search(each)]
        fitting = [each for each in defining if called.intersection(DEFINED.findall(each))] or defining
    else:
        fitting = [each for each in blocks if _READS_INPUT.search(each)]
    if not (program := (fitting or blocks)[-1]).strip():
        return program
    try:
        helpers = _helpers(program, [each for each in blocks if each is not program], called)
    except RecursionError:
        helpers = ""
    imports = _USUAL_IMPORTS if tests.are_calls or (scripts and "Solution" in DEFINED.findall(program)) else ""
    if tests.are_calls:  # a function that the program has not written must not be found among them
        unwritten = sorted(name for name in called if not re.search(rf"\bdef {re.escape(name)}\b", program))
        imports += "".join(f"globals().pop({name!r}, None)\n" for name in unwritten)
    # A future import must come first, and HumanEval's prompt may be followed by a whole function or by its body.
    futures = "".join(f"{line}\n" for line in program.splitlines() if line.startswith("from __future__"))
    before = "".join(f"{part}\n" for part in (imports, helpers, tests.given) if part)
    return futures + before + re.sub(r"(?m)^from __future__.*$", "", program)


def _helpers(program: str, others: list[str], called: set[str]) -> str:
    """The imports and definitions in other blocks that the program or its tests need, and that it lacks."""
    if not others or not (tree := parsed(program)):
        return ""
    kinds = ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign
    statements = [each for block in map(parsed, others) if block for each in block.body if isinstance(each, kinds)]
    needed, defined, taken = called | _free_names(tree), set().union(*map(_defined_by, tree.body)), set[int]()
    while places := [place for place, each in enumerate(statements) if _defined_by(each) & (needed - defined)]:
        taken.add(places[-1])
        needed, defined = needed | _free_names(statements[places[-1]]), defined | _defined_by(statements[places[-1]])
    if needed - defined - called:
        taken |= {place for place, each in enumerate(statements) if "*" in _defined_by(each)}
    return "\n".join(ast.unparse(statements[place]) for place in sorted(taken))


def _defined_by(node: ast.AST) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {(each.asname or each.name).partition(".")[0] for each in node.names}
    if isinstance(node, ast.arg):
        return {node.arg}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    return set().union(*map(_defined_by, ast.iter_child_nodes(node)))


def _free_names(tree: ast.AST) -> set[str]:
    """Those that it reads, and binds nowhere."""
    nodes = list(ast.walk(tree))
    binding = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.arg, ast.Name
    bound = (name for node in nodes if isinstance(node, binding) for name in _defined_by(node))
    return {node.id for node in nodes if isinstance(node, ast.Name)} - {*bound, *vars(builtins)}


def _python_blocks(text: str) -> list[str]:
    """The blocks that are labelled as Python, or else those with no label, or else the text up to any fence."""
    labelled, unlabelled = [], []
    for indent, label, code, closing in _FENCED.findall(text):
        code = re.sub(rf"(?m)^{indent}", "", code)
        if label.lower() in ("python", "python3", "py"):
            labelled.append(code if closing else code.partition("</answer>")[0])
        elif closing and not label:
            unlabelled.append(code)
    bare = text.rpartition("<answer>")[2].partition("</answer>")[0].partition("```")[0]
    return labelled or unlabelled or [bare]
