"""Runs in the sandbox: scores each answer with reasoning-gym, in a fork, so that no answer can affect the next."""

import ast
import base64
import json
import os
import pickle
import re
import select
import signal
import socket
import sys
import traceback
from typing import Any

_KNOWN_WORD = re.compile(r".|a?(?:sin|cos|tan|sec|csc|cot)h?|exp|log|ln|sqrt|pi|[aA]bs")


def _score(task: Any, request: dict[str, Any], line: int) -> float | str | None:
    """The score, or how the answer has defeated the scorer. None if the right one fares no better."""
    try:
        if isinstance(score := _score_in_a_fork(task, request, line, request["given"]), float):
            return score
        return score if isinstance(_score_in_a_fork(task, request, line, None), float) else None
    except OSError:  # as a TimeoutError is
        return None


def _score_in_a_fork(task: Any, request: dict[str, Any], line: int, given: str | None) -> float | str:
    heard, said = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.close(line)
            signal.setitimer(signal.ITIMER_PROF, request["seconds"])  # which counts CPU time, and then kills
            entry = pickle.loads(base64.b64decode(request["entry"]))
            os.write(said, str(float(task.score_answer(given or entry["answer"], entry))).encode())
        finally:
            os._exit(0)
    os.close(said)
    try:
        if not select.select([heard], [], [], request["clock_seconds"])[0]:
            raise TimeoutError
        score = float(os.read(heard, 64) or "nan")
    finally:
        os.close(heard)
        os.kill(child, signal.SIGKILL)
        _, status = os.waitpid(child, 0)
    is_late = os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGPROF
    return score if 0 <= score <= 1 else "out of time" if is_late else "error"


def _keep_answers_from_running() -> None:
    """Scorers read lists with eval, and formulas with sympy, which calls it too. So an answer could forge its score."""
    import sympy.physics.units  # noqa: F401  Each fork would import it again
    from sympy.parsing import sympy_parser

    to_python = sympy_parser.stringify_expr

    def only_literals(text: str) -> Any:
        if any(isinstance(node, ast.Name | ast.Attribute) for node in ast.walk(ast.parse(text.strip(), mode="eval"))):
            raise ValueError("not a literal")
        return eval(text, {})

    def only_formulas(text: str, *arguments: Any) -> str:
        # sympy parses names of its own while it imports a part of itself.
        if any(frame.f_code.co_name == "_find_and_load" for frame, _ in traceback.walk_stack(sys._getframe())):
            return to_python(text, *arguments)
        if not all(map(_KNOWN_WORD.fullmatch, re.findall(r"[^\W\d]+", text))) or "'" in text or '"' in text:
            raise ValueError("not a formula")
        return to_python(text, *arguments)

    sympy_parser.stringify_expr = only_formulas
    for name, module in list(sys.modules.items()):
        if name.startswith("reasoning_gym."):
            vars(module)["eval"] = only_literals


def main() -> None:
    import reasoning_gym

    _keep_answers_from_running()
    connection = socket.socket(fileno=int(sys.argv[1]))
    stream, tasks = connection.makefile("rw"), dict[str, Any]()
    print("ready", file=stream, flush=True)
    for request in map(json.loads, iter(stream.readline, "")):
        if (key := json.dumps([request["task"], request["options"]])) not in tasks:
            tasks[key] = reasoning_gym.create_dataset(request["task"], size=1, seed=0, **request["options"])
        print(json.dumps(_score(tasks[key], request, connection.fileno())), file=stream, flush=True)


if __name__ == "__main__":
    main()
