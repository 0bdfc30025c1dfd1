"""The app in docker-compose.yml. It knows nothing of rate limits."""

import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class App(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.startswith("/export"):
            time.sleep(2)  # Slow enough for exports to overlap.
        self.send_response(200)
        self.send_header("Content-Type", "text/plain")
        if self.path.startswith("/chat"):
            self.send_header("X-Tokens-Used", "400")
        self.end_headers()
        self.wfile.write(b"Hello from the app\n")

    do_POST = do_GET


ThreadingHTTPServer(("", 3000), App).serve_forever()
