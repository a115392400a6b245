"""A stand-in for the Hugging Face hub on loopback, with the one repository `lab/net`."""

import contextlib
import hashlib
import http.server
import json
import threading
from urllib.parse import unquote, urlparse

from support import with_data_file

COMMIT = "0123456789abcdef0123456789abcdef01234567"


@contextlib.contextmanager
def serving(folder):
    """The server logs paths in `asked`. Its `refusal` may be a status and an error code."""
    model = with_data_file(folder / "repo/onnx/m.onnx")
    files = {
        "onnx/m.onnx": model.read_bytes(),
        "onnx/m.onnx.json": b"{}",
        "onnx/weights.bin": model.with_name("weights.bin").read_bytes(),
        "big.bin": b"x",
    }
    siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
    info = json.dumps({"id": "lab/net", "sha": COMMIT, "siblings": siblings}).encode()
    pages = {f"/api/models/lab/net/revision/{revision}": info for revision in ("v2", COMMIT)}
    pages |= {f"/lab/net/resolve/{COMMIT}/{name}": data for name, data in files.items()}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(path := unquote(urlparse(self.path).path))
            body = b"" if server.refusal else pages.get(path, b"")
            status, code = server.refusal or (200 if body else 404, "")
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.refusal = [], None
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
