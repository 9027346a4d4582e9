"""Runs in the sandbox: scores each answer with reasoning-gym, in a fork, so that no answer can affect the next."""

import ast
import json
import os
import select
import signal
import socket
import sys
from typing import Any


def _score_in_a_fork(task: Any, request: dict[str, Any], line: int) -> float:
    """0 for an answer on which the scorer raises an error, crashes or hangs."""
    heard, said = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.close(line)
            os.write(said, str(float(task.score_answer(request["answer"], request["entry"]))).encode())
        finally:
            os._exit(0)
    os.close(said)
    try:
        score = float(os.read(heard, 64)) if select.select([heard], [], [], request["seconds"])[0] else 0.0
    except ValueError:
        score = 0.0
    os.close(heard)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return score if 0 <= score <= 1 else 0.0


def main() -> None:
    import reasoning_gym

    for name, module in list(sys.modules.items()):
        if name.startswith("reasoning_gym."):  # they call eval to read a list, and an answer could forge its score
            vars(module)["eval"] = ast.literal_eval
    connection = socket.socket(fileno=int(sys.argv[1]))
    stream, tasks = connection.makefile("rw"), dict[str, Any]()
    print("ready", file=stream, flush=True)
    for request in map(json.loads, iter(stream.readline, "")):
        if (key := json.dumps([request["task"], request["options"]])) not in tasks:
            tasks[key] = reasoning_gym.create_dataset(request["task"], size=1, seed=0, **request["options"])
        print(_score_in_a_fork(tasks[key], request, connection.fileno()), file=stream, flush=True)


if __name__ == "__main__":
    main()
