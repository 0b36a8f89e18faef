"""An HTTP server on a loopback port, which is its argument. It appends each request to the file `requests`.

A path that starts with `/token` or `/download` returns the file `response` in 5-byte chunks, and any other echoes the request."""

import http.server
import sys
from pathlib import Path


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        line = f"{self.path} {self.headers.get('Authorization')} {body}"
        with open("requests", "a") as log:
            print(line, file=log)
        content = Path("response").read_bytes() if self.path.startswith(("/token", "/download")) else line.encode()
        self.send_response(int(self.headers.get("X-Status", 200)))
        self.send_header("Content-Type", self.headers.get("Accept", "application/json"))
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        chunks = [content[offset : offset + 5] for offset in range(0, len(content), 5)] + [b""]
        self.wfile.write(b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks))

    do_GET = do_POST = handle_request


http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
