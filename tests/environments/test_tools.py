"""Users' tools and environments in their processes, and the tools of an MCP server."""

import random
import sys
from pathlib import Path

import psutil
import pytest

from grpo_cli.reporting.comparison import StoredRun
from grpo_cli.rollout import lockstep
from grpo_cli.runs.folder import RunFolder
from support import processes
from support.agents import GAME, call, observations
from support.tiny import read_jsonl, write_jsonl

TOOLS = '''
import asyncio, os, signal, subprocess, sys, time
from pathlib import Path

def note(text: str):
    with open("notes", "a") as file:
        print(text, file=file)
    return {"noted": text}

async def later(text: str):
    await asyncio.sleep(0.01)
    return note(text)

def misbehave(how: str):
    if how == "raise":
        raise KeyError("no such city")
    if how == "exit":
        sys.exit("goodbye")
    if how == "crash":
        os._exit(1)
    if how == "spawn":
        return subprocess.Popen(["sleep", "600"]).pid
    if how == "hang":
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
    Path(f"{how}.pid").write_text(str(os.getpid()))
    time.sleep(600)

def wait_for(text: str):
    while not Path("notes").exists() or text not in Path("notes").read_text():
        time.sleep(0.01)
    return "it came"

def untyped(text):
    pass

class Counting:
    """As in TRL's manual."""

    def reset(self, **kwargs) -> str | None:
        self.counter, self.file = 0, open(os.devnull)
        return f" Count to {kwargs['answer']}."

    def increment(self, step: int) -> int:
        """Increments the counter.

        Args:
            step: What to add.
        """
        self.counter += step
        return self.counter

    async def get_reward(self):
        return self.counter / 10

def counted(environments, **kwargs):
    return [env.counter for env in environments]

class Fragile:
    def reset(self, question):
        self.stage = ["reset", "step", "get_reward", "close", "reward", "nan", "none"][int(question[-1]) - 1]
        note(f"open {os.getpid()}")
        self._fail_at("reset")

    def step(self, text):
        self._fail_at("step")
        return "", float("nan") if self.stage == "nan" else 1, True

    def get_reward(self):
        return self._fail_at("get_reward")

    def close(self):
        note(f"close {os.getpid()}")
        self._fail_at("close")

    def _fail_at(self, stage):
        assert stage != self.stage, f"broken at {stage}"

def picky(prompts, **_):
    assert "case 5" not in prompts[0], "broken at reward"
    return [0] * len(prompts)
'''


@pytest.fixture(autouse=True)
def own_code():
    Path("own.py").write_text(TOOLS)
    before = set(psutil.Process().children(recursive=True))
    yield
    assert all(map(processes.is_gone, set(psutil.Process().children(recursive=True)) - before))


def notes():
    return Path("notes").read_text().splitlines()


def test_sync_and_async_calls_run_in_their_order_and_a_bad_one_is_answered(play, monkeypatch):
    monkeypatch.setattr("grpo_cli.environments.session.MOST_CALLS", 3)
    good = call("later", text="1") + call("note", text="2") + call("later", text="3")
    bad = "<tool_call>{oops}</tool_call>", call("nose"), call("note"), call("note", text="x") * 4
    scripts = [[message, "42"] for message in (good, *bad)]
    first, *others = play(scripts, "tools=[own.py:note,own.py:later]")
    assert notes() == ["1", "2", "3"] and observations(first) == [str({"noted": n}) for n in "123"]
    causes = "cannot be read", "There is no tool nose. The tools are: note, later.", "missing 1 required", "3 calls"
    for row, cause in zip(others, causes, strict=True):
        assert cause in observations(row)[0] and (row["tool_errors"], row["correct"]) == (1, True)


def test_nothing_runs_from_reasoning_or_from_a_turn_that_was_cut_off(play):
    scripts = [[f"<think>{call('note', text='thought')}</think>42"], [call("note", text="cut") + "." * 300]]
    rows = play(scripts, "tools=own.py:note")
    assert [(row["turns"], row["finish"]) for row in rows] == [(1, "stop"), (1, "length")]
    assert not Path("notes").exists()


def test_an_exception_is_an_observation_and_a_crash_costs_the_episode(play):
    scripts = [[call("misbehave", how=how), "42"] for how in ("raise", "exit", "spawn", "crash")]
    raised, exited, spawned, crashed = play(scripts, "tools=own.py:misbehave")
    assert observations(raised) == [str({"error": "'no such city'"})] and "goodbye" in observations(exited)[0]
    assert [row["reward"] for row in (raised, exited, spawned, crashed)] == [1, 1, 1, 0]
    assert (
        crashed["status"] == "failed"
        and "1 responses made their grading fail" in play.ran.err
        and "died" in play.ran.err
    )
    assert_ends(int(observations(spawned)[0]))


def assert_ends(pid):
    processes.wait_until(lambda: not psutil.pid_exists(pid) or processes.is_gone(psutil.Process(pid)), seconds=30)


def test_a_slow_tool_is_interrupted_and_one_that_ignores_that_is_killed(play):
    scripts = [[call("misbehave", how=how), "42"] for how in ("sleep", "hang")]
    slow, hung = play(scripts, "tools=own.py:misbehave", "rollout.tool_timeout=1")
    assert "took over 1 s" in observations(slow)[0] and slow["reward"] == 1
    assert hung["reward"] == 0 and "was killed" in hung["error"]
    assert_ends(int(Path("hang.pid").read_text()))


@pytest.mark.parametrize("is_repeatable", [True, False])
def test_a_slow_tool_holds_up_no_other_episode(is_repeatable, play, monkeypatch):
    """One episode's first call returns only after another's third."""
    monkeypatch.setattr("grpo_cli.engines.embedded.engine.EmbeddedEngine.is_repeatable", is_repeatable)
    monkeypatch.setattr(lockstep, "PATIENCE_SECONDS", 0.1)
    scripts = [[call("wait_for", text="c"), "42"], [*(call("note", text=text) for text in "abc"), "42"]]
    assert observations(play(scripts, "tools=[own.py:note,own.py:wait_for]")[0]) == ["it came"]


def test_trls_environment_class_runs_unedited_with_an_instance_for_each_episode(play):
    scripts = [[call("increment", step=2), call("increment", step=3), "x"], [call("increment", step=7), "x"]]
    rows = play(scripts, "tools=own.py:Counting", "reward.fn=own.py:counted")
    assert [observations(row) for row in rows] == [["2", "5"], ["7"]] and rows[0]["prompt"] == "case 0 Count to 42."
    assert [row["rewards"] for row in rows] == [{"counted": 5, "env": 0.5}, {"counted": 7, "env": 0.7}]


def test_whatever_was_opened_is_closed_wherever_a_failure_comes(play):
    rows = play([["a"]] * 7, "env=own.py:Fragile", "reward.fn=own.py:picky", "rollout.env_concurrency=1")
    causes = "", "at reset", "at step", "at get_reward", "at close", "at reward", "no finite number"
    assert [row["reward"] for row in rows] == [1, None, 0, 0, None, None, 0]
    assert all(cause in (row["error"] or "") for cause, row in zip(causes, rows, strict=True))
    opened = [line for line in notes() if line.startswith("open")]
    assert len(set(opened)) == len(opened) > 9
    assert notes() == [word for line in opened for word in (line, line.replace("open", "close"))]


def test_saved_episodes_keep_their_rewards_and_their_failures(play, grpo):
    rows = play([["42"]] * 3, "env=own.py:Fragile")
    arguments = "--completions", write_jsonl("saved.jsonl", rows), "env=own.py:Fragile", "reward=exact", "run.dir=again"
    grpo("eval", *arguments).ok()
    assert [row["reward"] for row in read_jsonl("again/samples.jsonl")] == [2, None, 0]


SEEDED = """
import random

class Seeded:
    def reset(self, seed):
        import numpy
        self.secret = [seed + 0, random.random(), numpy.random.rand()]
        return "case 0"

    def step(self, text):
        return str(self.secret), 0, text == "42"

class Swapped:
    def step(self, text):
        return "No.", False, 0.5

class House:
    def close(self, door: str):
        return f"{door} is shut"
"""


def test_equal_rows_are_different_games_and_a_rows_own_seed_counts_in_any_file(play):
    Path("seeded.py").write_text(SEEDED)
    Path("rows.csv").write_text("prompt,seed\nA,7\nB,7\nC,\nC,\n")
    rows = play([["a", *["42"] * 3]], "env=seeded.py:Seeded", "reward.fn=[]", "data.eval=rows.csv", "eval.samples=2")
    secrets = [observations(row)[0] for row in rows]
    assert secrets[::2] == secrets[1::2] and secrets[0] == secrets[2] and len(set(secrets)) == 3
    assert secrets[0].startswith(f"[7, {random.Random(7).random()}, ")


def test_a_report_tells_apart_games_that_begin_alike(train):
    options = (
        "data.train=generated:seeds",
        "eval.every=1",
        "eval.limit=30",
        "reward.correct_at=1",
        "train.steps=1",
        "run.dir=run",
    )
    train(*GAME, *options).ok()
    assert len(StoredRun.read(RunFolder(Path("run"))).scores(1)) == 30


def test_a_broken_step_shows_in_the_dry_run_and_close_may_be_a_tool(train, play):
    Path("seeded.py").write_text(SEEDED)
    train("env=seeded.py:Swapped", "--dry-run").refused("step must return (observation, reward, done)")
    train("tools=seeded.py:Swapped", "--dry-run").refused("Name it in env=")
    assert observations(play([[call("close", door="A"), "42"]], "tools=seeded.py:House")[0]) == ["A is shut"]


def test_a_group_shares_its_seed_and_a_run_shows_its_episodes(grpo, train, tiny):
    result = train(*GAME, "logger.report=true", "run.dir=run", "eval.every=2", "data.holdout=0.3", "--json").ok().json
    rows = read_jsonl("run/samples/step-1.jsonl")
    openings = [{row["prompt"].partition("\n\n")[2] for row in rows if row["group"] == group} for group in range(4)]
    assert {len(own) for own in openings} == {1} and len(set.union(*openings)) > 1
    figures = read_jsonl("run/metrics.jsonl")[0]
    assert figures["episodes/turns"] == sum(row["turns"] for row in rows) / 16 and figures["episodes/failed"] == 0
    assert result["eval_after"]["episodes/turns"] >= 1
    assert '<pre class="prompt">ok' in Path("run/report.html").read_text()
    assert "user: ok" in grpo("rollout", "--config", tiny, *GAME).ok().out
    assert "user: ok" in grpo("eval", "run", "eval.samples=4").ok().out
    assert "user\nTHE OBSERVATION<|im_end|>" in train(*GAME, "--dry-run").ok().out


def test_each_task_of_a_mix_has_its_own_environment_and_a_row_needs_no_answer(train, tiny):
    data = write_jsonl("mixed.jsonl", [{"question": "A", "answer": "1"}, {"question": "B"}, {"question": "C"}])
    own = f"tasks.game.data={data}", f"tasks.game.{GAME[0]}", "tasks.game.reward.fn=exact"
    train(*own, f"tasks.plain.data={tiny.with_name('task.jsonl')}", "run.dir=run").ok()
    rows = read_jsonl("run/samples/step-1.jsonl")
    assert {(row["task"], "env" in row["rewards"], "turns" in row) for row in rows} == {
        ("game", True, True),
        ("plain", False, False),
    }


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("tools=own.py:nose", "note"),
        ("tools=own.py:untyped", "needs a type for text"),
        ("tools=[own.py:note,own.py:note]", "Two tools are called note"),
        ("env=own.py:Counting", "use tools="),
        ("tools=own.py:note reward.fn=[]", "the tools give no reward"),
        ("tools=mcp:false", "does not answer as an MCP server"),
        ("env=URL", "does not answer as an OpenEnv server"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_load(arguments, cause, train, dead_url):
    train(*arguments.replace("URL", dead_url).split(), "--dry-run").refused(cause)


MCP_SERVER = '''
import os, sys
from mcp import types
from mcp.server.mcpserver import MCPServer

server = MCPServer("test", log_level="ERROR")

@server.tool()
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b

@server.tool()
def stock() -> types.CallToolResult:
    memo = types.TextResourceContents(uri="memo://one", text="Gate 5.")
    content = [types.EmbeddedResource(type="resource", resource=memo)]
    return types.CallToolResult(content=content, structured_content={"n": 173})

@server.tool()
def die() -> int:
    os._exit(1)

server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
'''


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_an_mcp_servers_tools_are_called_and_its_death_is_no_score(transport, play, proxied):
    Path("server.py").write_text(MCP_SERVER)
    port = processes.free_port()
    scripts = [[call("add", a=40, b=2) + call("stock"), "42"], [call("add", a="x"), "42"]]
    scripts.append([call("add", a=1, b=1), call("die"), "42"])
    options = "rollout.env_concurrency=1", "data.max_prompt_tokens=900"
    if transport == "stdio":
        rows = play(scripts, f"tools=mcp:{sys.executable} server.py", *options)
    else:
        with processes.started([sys.executable, "server.py", port], "log") as server:
            processes.wait_until(lambda: processes.listens(port), server)
            rows = play(scripts, f"tools=http://127.0.0.1:{port}/mcp", *options)
    assert observations(rows[0]) == ["42", 'Gate 5.\n{"n": 173}']
    assert [row["tool_errors"] for row in rows] == [0, 1, 0]
    assert [row["reward"] for row in rows] == [1, 1, None] and "MCP server" in rows[2]["error"]
    assert not proxied


FAILING_GATEWAY = """
import json, sys, uvicorn
from pathlib import Path
from mcp.server import MCPServer

server, calls, expired = MCPServer("x"), [], set()
server.tool(name="echo")(lambda text: text)
inner = server.streamable_http_app()

async def gateway(scope, receive, send):
    if scope["type"] != "http":
        return await inner(scope, receive, send)
    request = [await receive()]
    body, session = json.loads(request[0]["body"] or "{}"), dict(scope["headers"]).get(b"mcp-session-id")
    calls.append(text := body.get("params", {}).get("arguments", {}).get("text", ""))
    if text == "expire" and calls.count(text) == 1:
        expired.add(session)
    if body.get("method") == "server/discover":  # so that the client speaks the protocol that has sessions
        text = "400"
    text = "404" if session and session in expired else text
    if text.isdigit() or (text == "once" and calls.count(text) == 1):
        await send({"type": "http.response.start", "status": int(text) if text.isdigit() else 503})
        return await send({"type": "http.response.body"})

    async def again():
        return request.pop() if request else await receive()

    await inner(scope, again, send)

uvicorn.run(gateway, host="127.0.0.1", port=int(sys.argv[1]))
"""


def test_an_mcp_servers_outage_is_tried_again_and_never_told_to_the_model(play, monkeypatch):
    monkeypatch.setattr("grpo_cli.blame._PAUSES", (0.01,) * 3)
    Path("server.py").write_text(FAILING_GATEWAY)
    port, texts = processes.free_port(), ("once", "expire", "503", "429", "401")
    with processes.started([sys.executable, "server.py", port], "log", stdout=Path("out").open("w")) as server:
        processes.wait_until(lambda: processes.listens(port), server)
        rows = play([[call("echo", text=text), "42"] for text in texts], f"tools=http://127.0.0.1:{port}/mcp")
    assert [(row["reward"], observations(row)) for row in rows] == [(1, ["once"]), (1, ["expire"]), *[(None, [])] * 3]


def test_a_reward_gets_a_tools_list_as_trl_gives_it(play):
    Path("own.py").write_text(
        "def rows(kind: str):\n    return {'list': [(1, 'a')], 'dict': {'n': 1}, 'text': '[1]'}[kind]\n"
        "def seen(completions, log_extra, **_):\n"
        "    log_extra('seen', [repr([turn['content'] for turn in own[1:-1]]) for own in completions])\n"
        "    return [len(own[-1].get('tool_calls', ())) for own in completions]"
    )
    script = ["".join(call("rows", kind=kind) for kind in ("list", "dict", "text")), "42"]
    [row] = play([script], "tools=own.py:rows", "reward.fn=own.py:seen", "reward.completions=chat")
    assert row["logged"]["seen"] == repr([[(1, "a")], "{'n': 1}", "[1]"])
    [row] = play(
        [script], "tools=own.py:rows", "reward.fn=own.py:seen", "reward.completions=chat", "rollout.max_turns=1"
    )
    assert row["reward"] == 3  # the calls of the last message, which were not run


def test_a_long_result_is_whole_while_it_fits_the_context_and_a_cut_is_counted(play):
    Path("own.py").write_text("def say(count: int):\n    return 'x' * count")
    whole, cut = play([[call("say", count=count), "42"] for count in (400, 5000)], "tools=own.py:say", "--json")
    assert observations(whole) == ["x" * 400] and " [...] " in observations(cut)[0] and cut["correct"]
    assert play.ran.json["episodes/cut_observations"] == 1


def test_a_number_that_json_cannot_hold_is_no_argument_and_is_never_written(play):
    message = '<tool_call>{"name": "note", "arguments": {"text": 1e999}}</tool_call>'
    [row] = play([[message, "42"]], "tools=own.py:note", columns={"weight": float("nan")})
    assert "1e999 is no number" in observations(row)[0] and row["columns"]["weight"] is None


def test_episodes_queue_under_a_low_limit_on_open_files(tiny):
    command = *processes.GRPO, "rollout", "--config", tiny, *GAME, "rollout.prompts=48", "run.dir=run"
    processes.run(["sh", "-c", 'ulimit -n 128; exec "$@"', "sh", *command])
    assert [row["error"] for row in read_jsonl("run/samples.jsonl")] == [None] * 192


def test_a_hung_tool_and_what_it_started_end_with_a_trainer_that_is_killed():
    Path("hung.py").write_text(
        "import os, subprocess, time\ndef hang():\n"
        "    open('pids', 'w').write(f\"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}\")\n    time.sleep(600)"
    )
    script = """
import asyncio
from grpo_cli.environments.environment import Environment
from grpo_cli.environments.session import EnvSession

async def main():
    await (environment := Environment(["hung.py:hang"], None, None, 600)).open()
    await EnvSession(environment, None, str, 0)._ask("call", "hang", {}, 0)

asyncio.run(main())
"""
    with processes.started([sys.executable, "-c", script], "log") as trainer:
        processes.wait_until(lambda: Path("pids").exists() and Path("pids").read_text(), trainer)
        trainer.kill()
        trainer.wait()  # or the block's end would kill its reaper
    for pid in Path("pids").read_text().split():
        assert_ends(int(pid))


def test_a_default_timeout_for_sockets_does_not_end_an_idle_host(play):
    Path("own.py").write_text(f"import socket\nsocket.setdefaulttimeout(0.01)\n{TOOLS}")
    [row] = play([[call("note", text="1"), "42"]], "tools=own.py:note")
    assert row["correct"] and notes() == ["1"]
