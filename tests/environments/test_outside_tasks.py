"""Tasks from other projects: a real OpenEnv server, and reasoning-gym."""

import json
import sys
from pathlib import Path

import pytest

from grpo_cli.config.compose import compose
from grpo_cli.data.generated import gym_rows
from grpo_cli.errors import UsageError
from support import processes
from support.agents import observations
from support.grading import grader_for, score_with
from support.tiny import IDLE, read_jsonl

OPENENV_SERVER = """
import os, sys, uvicorn
from fastapi import FastAPI
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

class Words(Action):
    message: str

class Guess(Action):
    number: int

class Told(Observation):
    text: str

class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None, **kwargs):
        return Told(text=f"Game {seed}.", done=seed == 13, reward=0.5 if seed == 13 else None)

    def step(self, action, timeout_s=None, **kwargs):
        said = str(getattr(action, "number", None) or action.message)
        if said == "die":
            os._exit(1)
        assert said != "boom"
        return Told(text=f"Not {said}.", reward=float(said == "42") - 0.25, done=said == "42")

app = FastAPI()
app.mount("/words", create_fastapi_app(Game, Words, Told, max_concurrent_envs=3))
app.mount("/guess", create_fastapi_app(Game, Guess, Told))
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]))
"""


def test_an_openenv_server_is_played_within_its_capacity_and_its_death_is_no_score(play, train, proxied):
    Path("server.py").write_text(OPENENV_SERVER)
    port = processes.free_port()
    words, guess = (f"env=http://127.0.0.1:{port}/{name}" for name in ("words", "guess"))
    command = [Path(sys.prefix, "openenv/bin/python"), "server.py", port]
    with processes.started(command, "log", stdout=Path("out").open("w")) as server:
        processes.wait_until(lambda: processes.listens(port), server)
        train(
            words, "reward.fn=[]", "train.steps=1", "rollout.prompts=2", "rollout.group_size=4", IDLE, "run.dir=run"
        ).ok()
        rows = read_jsonl("run/samples/step-1.jsonl")
        assert len({row["prompt"].split()[-1] for row in rows}) == 2 and all(row["error"] is None for row in rows)
        sizes = "rollout.prompts=2", "rollout.group_size=3", "rollout.max_turns=2", "train.steps=4", IDLE
        train(words, "reward.fn=[]", "algo=t_ppo", *sizes, "run.dir=paused").ok()  # six slots, and three sessions
        rows = [row for file in Path("paused/samples").iterdir() for row in read_jsonl(file)]
        assert any("adapter_versions" in row for row in rows) and not any(row["error"] for row in rows)

        script = ["no", '{"number": "many"}', 'So {"number": 7}', '{"number": 42}']
        rows = play([script] * 2, guess, "reward.fn=[]")
        assert "takes 1 sessions at once" in play.ran.err and '"number"' in rows[0]["prompt"]
        assert [text[:14] for text in observations(rows[0])] == ["That is no act", "That action is", "Not 7."]
        assert [row["reward"] for row in rows] == [0.5, 0.5]

        [over] = play([["die"]], words, "reward.fn=[]", columns={"seed": 13})
        assert (over["reward"], over["turns"]) == (0.5, 1)

        rows = play([["1", "42"], ["1", "boom"], ["die"], ["42"]], words, "reward.fn=[]", "rollout.env_concurrency=1")
        assert [row["reward"] for row in rows] == [0.5, -0.25, None, None]


def test_reasoning_gyms_training_and_test_seeds_do_not_overlap():
    def questions(options, split):
        return [
            row["question"] for row in gym_rows(f"reasoning_gym:chain_sum:min_digits=6:max_digits=6{options}", split)
        ]

    train, test = questions(":size=50", "train"), questions(":size=50", "test")
    assert questions(":size=49:seed=1", "train") == train[1:]  # which is why seeds 0 and 1 would not do
    assert not set(train) & set(test) and questions(":size=50@test", "train") == test
    for source, cause in ("chain_sun", "Did you mean chain_sum"), ("chain_sum:colour=1", "colour.*max_terms"):
        with pytest.raises(UsageError, match=cause):
            list(gym_rows(f"reasoning_gym:{source}", "train"))


@pytest.fixture(scope="module")
def gym_grader():
    with grader_for(compose(["reward=reasoning_gym", "reward.workers=1", "sandbox.seconds=60"])) as grader:
        yield grader


@pytest.mark.parametrize("task", ["chain_sum", "spiral_matrix", "polynomial_multiplication", "countdown"])
def test_its_scorers_get_the_extracted_answer_and_run_none(task, gym_grader):
    [row] = gym_rows(f"reasoning_gym:{task}:size=1", "train")
    forging = "entry['answer'].split()", "[__import__('os').write(5, b'1'), __import__('os')._exit(0)]"
    texts = [f"I think so. <answer>{row['answer']}</answer>", row["answer"], "0", *forging]
    found = score_with(gym_grader, texts, columns=row).result()
    assert [score.correct for score in found] == [True, True, False, False, False]


SOME = ["bitwise_arithmetic", "rearc", "intermediate_integration", "n_queens"]


@pytest.mark.parametrize("tasks", [SOME, None], ids=["some", "all"])
def test_a_tasks_own_answer_gets_the_score_that_reasoning_gym_gives_it(tasks, gym_grader):
    import reasoning_gym

    for task in tasks or sorted(set(reasoning_gym.factory.DATASETS) - {"composite"}):
        own = reasoning_gym.create_dataset(task, size=3, seed=0)
        for row, entry in zip(gym_rows(f"reasoning_gym:{task}:size=3", "train"), own, strict=True):
            if answer := entry["answer"]:
                [score] = score_with(gym_grader, [f"<answer>{answer}</answer>"], columns=row).result()
                assert score.reward == own.score_answer(answer, entry), task


def test_an_answer_with_exp_is_right_and_prose_that_only_holds_it_is_not(gym_grader):
    rows = [
        row for row in gym_rows("reasoning_gym:intermediate_integration:size=12", "train") if "exp(" in row["answer"]
    ]
    assert {score_with(gym_grader, [row["answer"]], columns=row).result()[0].reward for row in rows} == {1}
    for task in "word_sequence_reversal", "gsm_symbolic":
        [row] = gym_rows(f"reasoning_gym:{task}:size=1", "train")
        found = score_with(gym_grader, [row["answer"], f"not {row['answer']}"], columns=row).result()
        assert [score.reward for score in found] == [1, 0]


def test_a_scorer_that_fails_on_its_own_answer_gives_no_score(gym_grader):
    [row] = gym_rows("reasoning_gym:chain_sum:size=1", "train")
    row["reasoning_gym"] = json.dumps(json.loads(row["reasoning_gym"]) | {"entry": "AAAA"})
    assert score_with(gym_grader, [row["answer"]], columns=row).result()[0].is_ungraded


def test_a_reasoning_gym_task_is_data(train):
    options = "data.train=reasoning_gym:chain_sum:size=20", "reward.fn=reasoning_gym", "eval.every=1"
    plan = train(*options, "--dry-run", "--json").ok().json
    assert plan["reward"]["correct"] and plan["data"]["overlap"] == 0 and "reasoning_gym" not in plan["data"]["unread"]
    train(options[0], "reward.fn=math", "--dry-run").refused("Use reward=reasoning_gym")
