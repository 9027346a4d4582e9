"""A judge on loopback, which speaks OpenAI's chat protocol."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def serving_judge(reply_to, query=""):
    """`reply_to(response)` gives the status and the text or the whole choice of each reply, and then any headers."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.headers, body))
            status, text, *headers = reply_to(json.loads(body["messages"][-1]["content"])["response"])
            choice = text if isinstance(text, dict) else {"message": {"role": "assistant", "content": text}}
            reply = json.dumps({"choices": [choice]}).encode()
            self.send_response(status if self.path == f"/v1/chat/completions{query}" else 404)
            for header in headers:
                self.send_header(*header)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1{query}"
        options = f"reward.judge_url={url}", "reward.judge_model=judge", "reward.rubric=Be kind."
        yield SimpleNamespace(url=url, options=options, requests=requests)
        server.shutdown()
