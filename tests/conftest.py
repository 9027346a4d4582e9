import gc
import json
import logging
import os
import socket
import tempfile
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

# Before any library reads them. Nothing here may reach beyond loopback, and two test processes share two cores.
os.environ |= {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "VLLM_TARGET_DEVICE": "cpu",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
if os.environ.get("REAL_CARD"):  # see support/on_card.py
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
for name in "SLURM_JOB_ID", "WANDB_NAME", "WANDB_RUN_ID":
    os.environ.pop(name, None)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The slowest files first, so that both test processes end together."""
    slow = (
        "test_on_card.py",
        "test_ranks.py",
        "test_vllm_server.py",
        "test_resume.py",
        "test_vllm.py",
        "test_headline.py",
        "test_doctor.py",
    )
    items.sort(key=lambda item: item.path.name not in slow)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("grpo_cli")  # as it is before a command sets it up, so that caplog sees it
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.INFO)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from support.tiny import Models

    gc.freeze()  # or every full collection walks all of torch and transformers again
    return Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def tiny(models):
    """Settings for a run of a second or so, on a task that the tiny model can learn."""
    from support.tiny import task_file

    return task_file(models.root, models["qwen2"])


@pytest.fixture
def wandb_home(tmp_path, monkeypatch):
    """No key, and no file outside the test's folder."""
    for name in ("HOME", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)


@pytest.fixture
def dead_url():
    """A port of our own that does not listen."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}"


@pytest.fixture
def proxied(monkeypatch):
    """Under a cluster's proxy, which refuses everything. It lists what it was asked for."""
    from support.proxy import clusters_proxy

    with clusters_proxy(monkeypatch) as asked:
        yield asked


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def ok(self):
        assert self.code == 0, self.err
        return self

    def refused(self, *phrases, code=2):
        assert self.code == code, self.err
        assert "Traceback (most recent call last)" not in self.err
        for phrase in phrases:
            assert phrase in self.err
        return self


@pytest.fixture
def grpo(capfd):
    """The command line, in this process."""
    from grpo_cli.cli.app import run

    def call(*arguments):
        capfd.readouterr()
        return Ran(run([str(argument) for argument in arguments]), *capfd.readouterr())

    return call


@pytest.fixture
def train(grpo, tiny):
    return lambda *arguments: grpo("train", "--config", tiny, *arguments)


@pytest.fixture
def play(grpo, tiny, models, monkeypatch):
    """Runs a scripted episode for each list of messages, through `grpo eval`, and gives their rows."""
    from support.agents import follow, model_with
    from support.tiny import read_jsonl, write_jsonl

    def run(scripts, *arguments, template="json", columns=()):
        folder, run_dir = model_with(models, template), tempfile.mkdtemp(dir=".")
        rows = [{"question": f"case {n}", "answer": "42"} | dict(columns) for n in range(len(scripts))]
        run.requests = follow(scripts, folder, monkeypatch)
        options = f"model.name={folder}", f"data.eval={write_jsonl('cases.jsonl', rows)}", "reward.fn=exact"
        options += "rollout.max_new_tokens=300", "reward.max_failure_rate=1", f"run.dir={run_dir}"
        by_key = {option.partition("=")[0]: option for option in (*options, *arguments)}
        run.ran = grpo("eval", "--config", tiny, *by_key.values()).ok()
        return sorted(read_jsonl(f"{run_dir}/samples.jsonl"), key=lambda row: row["row"])

    return run
