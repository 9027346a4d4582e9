"""An OpenEnv server's session, in the form of a text environment. It speaks the server's WebSocket protocol."""

import contextlib
import json
import re
from typing import Any

from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line
from grpo_cli.system.http import bypass_if_local, proxy_advice

_OPEN_SECONDS = 20
_MOST_PROBED = 64
_NOT_SHOWN = ("reward", "done", "metadata")


class ServerFull(ConnectionError):
    """The server allows no further session."""


class Refused(RuntimeError):
    """The server has answered with an error."""


class OpenEnvServer:
    """What is found out once: how an action is written, and how many sessions the server takes."""

    def __init__(self, url: str) -> None:
        import httpx

        self.url = re.sub(r"^ws", "http", url.rstrip("/").removesuffix("/ws"))
        try:
            bypass_if_local(self.url)
            reply = httpx.get(f"{self.url}/schema", timeout=_OPEN_SECONDS, follow_redirects=True)
            action = reply.raise_for_status().json()["action"]
            self.capacity = self._capacity()
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, KeyError) as error:
            cause = first_line(error) + proxy_advice(self.url)
            raise UsageError(f"env={url} does not answer as an OpenEnv server: {cause}") from None
        fields = {name: each for name, each in action.get("properties", {}).items() if name != "metadata"}
        names = action.get("required") or list(fields)
        is_text = len(names) == 1 and fields[names[0]].get("type") == "string"
        self.text_field: str | None = names[0] if is_text else None
        self.fields = fields

    def _capacity(self) -> int | None:
        """Opens sessions until one is refused. None if the server takes more than are tried."""
        sessions: list[OpenEnvSession] = []
        try:
            for _ in range(_MOST_PROBED):
                sessions.append(session := OpenEnvSession(self))
                session.ask("state")
        except ServerFull:
            if len(sessions) == 1:
                raise
            return len(sessions) - 1
        finally:
            for session in sessions:
                session.close()
        return None


class OpenEnvSession:
    def __init__(self, server: OpenEnvServer) -> None:
        from websockets.sync.client import connect

        self.server = server
        self.final_reward: float | None = None  # of a game that was over at its reset
        address = f"{server.url.replace('http', 'ws', 1)}/ws"
        self.socket = connect(address, open_timeout=_OPEN_SECONDS, max_size=None, ping_interval=None)

    def reset(self, **row: Any) -> str:
        """The server gets the row's plain columns, and the group's seed."""
        plain = {name: cell for name, cell in row.items() if isinstance(cell, str | int | float | bool)}
        outcome = self.ask("reset", plain)
        self.final_reward = (outcome.get("reward") or 0.0) if outcome.get("done") else None
        text = _shown(outcome["observation"])
        return text if self.server.text_field else f"{text}\n\n{self._how_to_act()}".lstrip()

    def step(self, text: str) -> tuple[str, float, bool]:
        """An action that the server cannot take is the model's mistake, and is answered."""
        if self.final_reward is not None:
            return "", self.final_reward, True
        if (action := self._action(text)) is None:
            return f"That is no action. {self._how_to_act()}", 0.0, False
        try:
            outcome = self.ask("step", action)
        except Refused as error:
            if error.args[0] != "VALIDATION_ERROR":
                raise
            return f"That action is not valid. {self._how_to_act()}", 0.0, False
        return _shown(outcome["observation"]), outcome.get("reward") or 0.0, bool(outcome.get("done"))

    def close(self) -> None:
        """Waits for the server's end of the session, since only then is its place free."""
        from websockets.exceptions import ConnectionClosed

        try:
            self.socket.send(json.dumps({"type": "close"}))
            self.socket.recv(_OPEN_SECONDS)
        except (ConnectionClosed, TimeoutError):
            pass
        finally:
            self.socket.close()

    def ask(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        from websockets.exceptions import ConnectionClosed

        with contextlib.suppress(ConnectionClosed):  # the server may have said why
            self.socket.send(json.dumps({"type": kind} | ({} if data is None else {"data": data})))
        reply = json.loads(self.socket.recv())
        if reply["type"] != "error":
            return reply["data"]
        code, message = reply["data"].get("code"), reply["data"].get("message")
        raise ServerFull(message) if code == "CAPACITY_REACHED" else Refused(code, message)

    def _action(self, text: str) -> dict[str, Any] | None:
        if self.server.text_field:
            return {self.server.text_field: text}
        try:
            return json.JSONDecoder().raw_decode(text, text.index("{"))[0]
        except (ValueError, RecursionError):
            return None

    def _how_to_act(self) -> str:
        return f"Reply with one JSON object that has these fields: {json.dumps(self.server.fields)}"


def _shown(observation: dict[str, Any]) -> str:
    """An observation's one text, or else its fields as JSON."""
    fields = {name: value for name, value in observation.items() if name not in _NOT_SHOWN and value is not None}
    if len(fields) == 1 and isinstance(only := next(iter(fields.values())), str):
        return only
    return json.dumps(fields, ensure_ascii=False) if fields else ""
