"""A real `vllm serve` on loopback."""

import contextlib
import json
import os
import sys
import threading
from pathlib import Path
from statistics import fmean

import httpx
import pytest

from grpo_cli.engines.protocol import Decoding
from grpo_cli.engines.vllm_client import ServerClient
from grpo_cli.engines.vllm_server import ServerEngine
from grpo_cli.model.facts import read_model_facts
from grpo_cli.records import GAP, Episode, Problem, Turn
from grpo_cli.rollout.episode import Assignment, Sampling
from support import processes
from support.agents import GAME, assert_sound_episodes
from support.pausing import assert_pauses_and_continues, played
from support.plain import PlainModel
from support.processes import GRPO, started, steps_done, wait_until
from support.proxy import proxy_to
from support.runs import POOL, assert_ends_at_stop_strings, assert_pool_was_sound, assert_same_step, copies
from support.tiny import CPU, STOPS, load, peft_adapter, random_model, read_jsonl, tokenizer, two_tasks, variant, words

KEY = "a-test-key"


class Server(contextlib.ExitStack):
    def __init__(self, model, log):
        super().__init__()
        port = processes.free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", log
        self.options = "sampler=vllm_server", f"sampler.server.urls={self.url}"
        self.command = [Path(sys.executable).with_name("vllm"), "serve", model, "--host=127.0.0.1", f"--port={port}"]
        self.command += [
            "--enable-lora",
            "--max-lora-rank=16",
            "--logprobs-mode=processed_logprobs",
            f"--api-key={KEY}",
        ]
        self.command += ["--dtype=float32", "--enforce-eager", "--max-model-len=256", "--max-num-seqs=32"]
        self.command += [f"--kv-cache-memory-bytes={1 << 25}", "--gpu-memory-utilization=0.1"]

    def start(self):
        environment = os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        process = self.enter_context(started(self.command, self.log, env=environment, stdout=self.log.open("a")))
        wait_until(self.models, process)

    def models(self):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/v1/models", headers={"Authorization": f"Bearer {KEY}"}, timeout=60).json()[
                "data"
            ]


@pytest.fixture(scope="module")
def server(models):
    with Server(models["qwen2"], models.root / "server.log") as running:
        running.start()
        yield running


@pytest.fixture(autouse=True)
def api_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)


def assert_learnt(run):
    metrics = read_jsonl(f"{run}/metrics.jsonl")
    assert fmean(row["reward"] for row in metrics[-2:]) > metrics[0]["reward"] + 0.3
    return metrics


def test_training_learns_and_survives_the_servers_restart(server, tiny):
    command = [
        *GRPO,
        "train",
        "--config",
        tiny,
        *server.options,
        "sampler.server.retries=30",  # the default's three minutes may not cover the restart on a slow machine
        "train.steps=10",
        "train.lr=0.01",
        "run.dir=run",
        "--json",
    ]
    with started(command, "log") as trainer:
        wait_until(lambda: steps_done("run") >= 2, trainer)
        server.close()
        assert steps_done("run") < 10
        server.start()
        output, _ = trainer.communicate(timeout=200)
    assert json.loads(output)["status"] == "finished"
    assert all(row[GAP] < 1e-4 for row in assert_learnt("run"))
    assert len(server.models()) == 1 and not list(Path("run/adapters").iterdir())
    assert KEY not in Path("run/config.yaml").read_text()


def test_overlapped_sampling_is_one_step_stale_and_learns(server, train):
    train(*server.options, "pace=fast", "train.steps=12", "eval.every=5", "run.dir=run").ok()
    metrics = assert_learnt("run")
    assert max(row["sampling/staleness/max"] for row in metrics) == 1 and max(row[GAP] for row in metrics) < 1e-4


def test_a_server_samples_on_while_two_ranks_update_and_a_killed_run_keeps_its_groups(server, train, tiny, models):
    options = *server.options, *POOL, "algo=dapo", "train.save_every=1", "run.dir=run"
    with started([*GRPO, "train", "--config", tiny, *options, "train.steps=999", "--nproc", "2"], "log") as launcher:
        wait_until(lambda: steps_done("run") >= 5, launcher)
    last = steps_done("run") + 2
    assert "Resuming from step" in train(*options, f"train.steps={last}").ok().err
    assert_pool_was_sound("run", last)
    # Whole groups were sampled by an adapter while the step after it was being trained.
    assert any(
        row["adapter_version"] < step - 1 for step in (2, 3, 4) for row in read_jsonl(f"run/samples/step-{step}.jsonl")
    )


def test_a_served_teacher_gives_the_advantages_of_the_same_one_in_the_process(server, train, models, dead_url):
    options = "algo=distill", f"model.name={models.teacher}"
    train(*options, f"algo.teacher={models['qwen2']}", "run.dir=own").ok()
    train(*options, f"algo.teacher={server.url}/v1", "run.dir=served").ok()
    own, served = ([row["advantage"] for row in read_jsonl(f"{run}/samples/step-1.jsonl")] for run in ("own", "served"))
    assert served == pytest.approx(own, abs=1e-4) and fmean(own) < -0.1
    train(*options, f"algo.teacher={server.url}", "rollout.max_new_tokens=300").refused("--max-model-len")
    train(*options, f"algo.teacher={dead_url}").refused("The teacher at", "vllm serve", code=1)
    train(*options, f"algo.teacher={server.url}", "train.steps=3", "run.dir=own").refused("algo.teacher:")
    other = variant(models["qwen2"], "other", words(special=["<extra>"]))
    train("algo=distill", f"model.name={other}", f"algo.teacher={server.url}").refused("another tokenizer")


def test_a_response_is_paused_and_continued_under_a_new_adapter(server, tiny, tmp_path, monkeypatch):
    config, policy = load(tiny, *server.options)
    engine = ServerEngine(config.sampler.server, read_model_facts(config.model), 4, policy, CPU, tmp_path)
    engine.stop_ids = []
    bodies, complete = [], ServerClient.complete

    async def note_body(self, body, adapter, samples):
        bodies.append(body)
        await complete(self, body, adapter, samples)

    monkeypatch.setattr(ServerClient, "complete", note_body)
    assert_pauses_and_continues(engine, policy, config.model.name, length=60)
    # No tokens are held back, which a pause would lose unless the response had ended. The requests show that, and the
    # events do not: a busy server merges those.
    assert {(body["stream"], body.get("stream_interval", 1)) for body in bodies} == {(True, 1)}
    engine.close()


def test_sharded_ranks_give_the_ids_and_gradients_of_one(server, train, tiny):
    options = [*server.options, "algo=ppo", "algo.kl.beta=0.1", "rollout.prompts=3", "train.updates=1"]
    options += ["train.max_grad_norm=1e9", "train.activation_checkpointing=true", "train.micro_batch_tokens=100"]
    # Further rounds, for which the ranks tell each other of their groups while the server samples.
    options += ["algo.collector=dynamic", "rollout.group_size=2", "algo.rounds.max=9", *two_tasks(tiny)]
    train(*options, "train.steps=1", "run.dir=one").ok()
    copies("one", "two")
    train(*options, "run.dir=one").ok()
    processes.run([*GRPO, "train", "--config", tiny, *options, "run.dir=two", "train.fsdp=true", "--nproc", "2"])
    assert_same_step("one", "two", 2, ["policy", "critic"])
    assert read_jsonl("two/metrics.jsonl")[1]["groups/sampled"] > 3


@pytest.mark.parametrize("options", ["algo=grpo", "algo=t_ppo rollout.staleness=1 algo.critic.pretrain_steps=1"])
def test_ragged_episodes_each_have_their_own_history(options, server, train, models):
    """Windows that are sampled ahead are all stale, so their gap is read on a probe."""
    assert (
        "An episode that grows"
        in train(*server.options, *GAME, *options.split(), "train.steps=4", "run.dir=run").ok().err
    )
    assert_sound_episodes("run", PlainModel(models["qwen2"]))


def test_two_ranks_play_a_standing_pool_of_episodes(server, tiny):
    options = *server.options, *GAME, "pace=fast", "train.steps=4", "run.dir=run"
    processes.run([*GRPO, "train", "--config", tiny, *options, "--nproc", "2"])
    assert_sound_episodes("run")


def test_a_wrong_key_or_another_model_is_refused(server, train, models, monkeypatch):
    train(*server.options, f"model.name={models['qwen3']}").refused("could not load the adapter")
    other = random_model(Path("other"), "qwen2", rms_norm_eps=1.0)
    train(*server.options, f"model.name={other}").refused("does not follow the trainer", code=1)
    monkeypatch.setenv("VLLM_API_KEY", "another")
    train(*server.options).refused("refused the API key")


def test_a_server_on_this_machine_is_asked_directly_and_the_proxy_is_named_for_any_other(server, train, proxied):
    train(*server.options, "algo=distill", f"algo.teacher={server.url}").ok()
    assert not proxied
    for elsewhere in (
        ["sampler=vllm_server", "sampler.server.urls=http://node.test"],
        ["algo=distill", "algo.teacher=http://node.test"],
    ):
        assert (
            "a-password"
            not in train(*elsewhere).refused("through the proxy 127.0.0.1", "add node.test to no_proxy").err
        )
    assert len(proxied) == 2


def test_what_a_server_would_refuse_is_refused_before_the_model_loads(server, train):
    """The longest prompt has 24 tokens, and the server takes 256."""
    for option, cause in (
        ("rollout.max_new_tokens=233", "takes 256 tokens at most, and a prompt with its response may need 257"),
        ("eval.max_new_tokens=233", "lower eval.max_new_tokens"),
        ("rollout.temperature=2.5", "no temperature above 2"),
    ):
        for dry in [], ["--dry-run"]:
            assert "Loading" not in train(*server.options, option, "eval.every=1", *dry).refused(cause).err
    train(*server.options, "rollout.max_new_tokens=232", "rollout.temperature=2", "train.steps=1").ok()


def test_a_response_that_goes_on_inside_a_character_is_not_ended_by_a_stop_string_in_its_prompt(server, tiny, tmp_path):
    config, policy = load(tiny, *server.options)
    engine = ServerEngine(config.sampler.server, read_model_facts(config.model), 4, policy, CPU, tmp_path)
    half = Episode((Turn(tuple(tokenizer().encode("é")[:1]), (-1.0,), 0, "paused"),))
    halted = Assignment(0, Problem("End with STOP.", "1", {}, "f", 0), 8, 0, halted=(half,) * 8)
    engine.update_weights(0)
    sampling = Sampling(Decoding(1.0), 8, stop=("STOP",))
    episodes = engine.loop.run(played(engine, halted, sampling)).episodes
    engine.close()
    assert all((each.finish == "stop") == (each.ids[-1] in STOPS) for each in episodes)
    assert any(len(each.turns) > 2 for each in episodes)  # the server did end some


def test_more_stop_strings_than_a_server_takes(server, train, grpo):
    strings = ["W", "X", "Y", "Z", "12", "3 "]
    options = f"rollout.stop={json.dumps(strings)}", "rollout.max_new_tokens=12", "rollout.group_size=16"
    train(*server.options, *options, "train.steps=1", "run.dir=run").ok()
    assert_ends_at_stop_strings(read_jsonl("run/samples/step-1.jsonl"), strings)
    assert "env VLLM_MAX_STOP_STRINGS=6 vllm serve" in grpo("export", "run", "--to", "adapter").ok().out


def test_retries_are_bounded_and_go_to_the_next_server(server, train, dead_url):
    options = "sampler=vllm_server", "sampler.server.retries=1", "train.steps=1"
    train(*options, f"sampler.server.urls={dead_url}").refused(
        "failed 2 times", "vllm serve", "--host 127.0.0.1", code=1
    )
    train(*options, f"sampler.server.urls=[{dead_url},{server.url}]").ok()


def test_stop_strings_and_an_adapter_with_several_ranks(server, train, models, dead_url):
    adapter = peft_adapter(models["qwen2"], "own", rank_pattern={"down_proj": 16}, alpha_pattern={"q_proj": 2})
    options = f"model.adapter={adapter}", 'rollout.stop=[12,"3 "]', "rollout.max_new_tokens=12", "rollout.group_size=16"
    asked = []
    with proxy_to(server.url, lambda request, reply: asked.append(reply) or (200, json.dumps(reply))) as url:
        train("sampler=vllm_server", f"sampler.server.urls={url}", *options, "run.dir=run").ok()
    rows = read_jsonl("run/samples/step-1.jsonl") + read_jsonl("run/samples/step-2.jsonl")
    assert_ends_at_stop_strings(rows, ["12", "3 "])
    assert all(row[GAP] < 1e-4 for row in read_jsonl("run/metrics.jsonl"))
    sampled = sum(len(choice["token_ids"]) for reply in asked[1:] for choice in reply["choices"])
    assert sampled == sum(len(row["completion_ids"]) for row in rows)  # the server itself stopped
    nowhere = "sampler=vllm_server", f"sampler.server.urls={dead_url}", "sampler.server.retries=0"
    train(*nowhere, *options).refused("--max-lora-rank 16", code=1)


def with_first_choice(**changes):
    return lambda reply: (200, json.dumps(reply | {"choices": [reply["choices"][0] | changes, *reply["choices"][1:]]}))


SPOILT = [
    lambda reply: (200, json.dumps(reply | {"choices": reply["choices"][1:]})),
    lambda reply: (200, json.dumps(reply | {"choices": reply["choices"][:1] * len(reply["choices"])})),
    lambda reply: (200, json.dumps(reply).replace('"token_ids"', '"other"')),
    lambda reply: (200, "<html>Welcome</html>"),
    lambda reply: (408, "Request timeout"),
    with_first_choice(token_ids=None),
    with_first_choice(token_ids=[999], logprobs={"token_logprobs": [-1.0]}),
    with_first_choice(token_ids=[1], logprobs={"token_logprobs": [float("nan")]}),
    with_first_choice(token_ids=[1], logprobs={"token_logprobs": [None]}),
    with_first_choice(token_ids=[1, 2], logprobs={"token_logprobs": [-1.0]}),
    with_first_choice(token_ids=[1] * 99, logprobs={"token_logprobs": [-1.0] * 99}),
]


def test_a_spoilt_reply_is_never_trained_on_and_is_asked_for_again(server, train):
    train(*server.options, "rollout.prompts=6", "run.dir=sound").ok()
    left, seen = list(SPOILT), set()

    def spoil(request, reply):
        is_new, _ = request["seed"] not in seen, seen.add(request["seed"])
        return left.pop()(reply) if left and is_new else (200, json.dumps(reply))

    with proxy_to(server.url, spoil) as url:
        ran = train("sampler=vllm_server", f"sampler.server.urls={url}", "rollout.prompts=6", "run.dir=run").ok()
    assert not left and "Retrying" in ran.err
    for step in 1, 2:
        sound, retried = (read_jsonl(f"{run}/samples/step-{step}.jsonl") for run in ("sound", "run"))
        assert [row["completion_ids"] for row in sound] == [row["completion_ids"] for row in retried]


def test_a_server_that_hangs_is_set_aside_and_tried_again_later(server, train):
    recovered, hung, served = threading.Event(), [], []

    def hang_for_three_steps(request, reply):
        if steps_done("run") >= 3:
            recovered.set()
        (served if recovered.is_set() else hung).append(request["n"])
        wait_until(lambda: steps_done("run") >= 3)
        return 200, json.dumps(reply)

    with proxy_to(server.url, hang_for_three_steps) as url:
        options = f"sampler.server.urls=[{server.url},{url}]", "sampler.server.timeout=6", "train.steps=6"
        ran = train("sampler=vllm_server", *options, "run.dir=run").ok()
    assert ran.err.count("It is set aside") == 1 and f"{url} answers again" in ran.err
    assert hung.count(8) == 2 and 8 in served  # only the first step's groups waited for it
