"""A policy that follows a script, chat templates with the traps of real ones, and checks of any engine's episodes."""

import json
import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from grpo_cli.engines.embedded.engine import EmbeddedEngine
from grpo_cli.records import GAP, Turn
from support.tiny import TURN_END, read_jsonl, variant, words

GAMES = Path(__file__).with_name("game.py")
GAME = f"env={GAMES}:Game", "reward.fn=[]", "rollout.max_new_tokens=14", "rollout.max_turns=3", "rollout.group_size=4"

_GENERATE = EmbeddedEngine.generate
_TOOLS = "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
_JSON_CALL = "<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
_XML_CALL = (
    "<tool_call>\n<function={{ call.function.name }}>\n{% for name, value in call.function.arguments.items() %}"
    "<parameter={{ name }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
_BARE_CALL = '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }} }'
_WITHOUT_OLD_THOUGHTS = "m.content if loop.last else m.content.split('</think>')[-1]"


def _template(call, content="m.content", opening=""):
    return (
        f"{_TOOLS}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n{{{{ {content} }}}}"
        f"{{% for call in m.tool_calls or [] %}}{call}{{% endfor %}}<|im_end|>\n{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{opening}{{% endif %}}"
    )


TEMPLATES = {
    "no_tools": None,  # as SmolLM2's
    "json": _template(_JSON_CALL),  # as Qwen2.5's
    "forgetful": _template(_JSON_CALL, _WITHOUT_OLD_THOUGHTS),  # as Qwen3's
    "thinking_xml": _template(_XML_CALL, _WITHOUT_OLD_THOUGHTS, "<think>\n"),  # as Qwen3.5's
    "bare": _template(_BARE_CALL),  # as Llama 3's
}


def model_with(models, template):
    """The tiny model with that template, and with Qwen's tags and one word as single tokens."""
    if not (folder := models.root / f"agent-{template}").exists():
        own = words(TEMPLATES[template])
        own.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "</tool_response>", "hello"])
        variant(models["qwen2"], folder, own)
    return folder


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def follow(scripts, folder, monkeypatch):
    """Makes the engine answer the prompt `case N` with the messages of script N. Gives the list of its requests.

    A message is text, to which the end of the turn is added, or a list of ids, which is taken as it is.
    """
    tokenizer, requests, contexts = AutoTokenizer.from_pretrained(folder), [], {}

    async def generate(engine, request):
        if not request.is_one_episode:
            return await _GENERATE(engine, request)
        requests.append(request)
        case = int(re.search(r"case (\d+)", tokenizer.decode(request.prompt_ids))[1])
        earlier = [length for length in contexts.setdefault(case, set()) if length < len(request.context)]
        contexts[case].add(len(request.context))
        message = scripts[case][len(earlier)]
        whole = [*tokenizer.encode(message), TURN_END] if isinstance(message, str) else message
        ids = tuple(whole[: request.max_tokens])
        return [Turn(ids, (-1.0,) * len(ids), 0, "stop" if len(ids) == len(whole) else "length")] * request.n

    monkeypatch.setattr(EmbeddedEngine, "generate", generate)
    return requests


def observations(row):
    return [message["content"] for message in row["messages"] if message["role"] != "assistant"]


def sampled(row):
    return [token for token, mask in zip(row["completion_ids"], row["loss_mask"], strict=True) if mask]


def assert_sound_episodes(run, stock=None):
    """A run of GAME. With a stock model, the first step's log-probs are those of each episode as one sequence."""
    steps = [read_jsonl(file) for file in sorted(Path(run, "samples").iterdir())]
    rows = [row for own in steps for row in own]
    assert {row["turns"] for row in rows} == {1, 2, 3} and {row["finish"] for row in rows} >= {"stop", "length"}
    for row in rows:
        assert len(row["completion_ids"]) == len(row["loss_mask"]) == len(row["logprobs"])
        assert [logprob is not None for logprob in row["logprobs"]] == list(map(bool, row["loss_mask"]))
        said = [message["content"] for message in row["messages"] if message["role"] == "assistant"]
        assert observations(row) == [f"ok{turn}" + "." * len(text) for turn, text in enumerate(said[:-1], 1)]
    gaps = [row[GAP] for row in read_jsonl(f"{run}/metrics.jsonl") if row[GAP] is not None]
    assert max(gaps) < 1e-4
    for row in steps[0] if stock else ():
        expected = stock.logprobs(row["prompt_ids"], row["completion_ids"])[0].tolist()
        masked = [
            pytest.approx(value, abs=2e-4) if m else None for value, m in zip(expected, row["loss_mask"], strict=True)
        ]
        assert row["logprobs"] == masked
