"""A model on loopback, for the scripts here, that gives its answers in turn."""

import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


def serve(*answers):
    """Start the server, and return its base URL."""
    remaining = itertools.cycle(answers)

    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            message = {"role": "assistant", "content": next(remaining)}
            reply = {"id": "reply", "object": "chat.completion", "created": 0, "model": "mock"}
            reply["choices"] = [{"index": 0, "message": message, "finish_reason": "stop"}]
            reply["usage"] = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    server = HTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1"
