"""Google's token servers, on loopback: a key buys a token, and a token buys another account's."""

import json
import ssl
import threading
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import pytest
import trustme
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import rsa
from google.auth import jwt


@contextmanager
def serving(answer, authority=None, poll=0.01):
    """Yields the URL of a server that replies with `answer(path, headers, body)`: status, JSON."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"])).decode()
            status, reply = answer(self.path, self.headers, body)
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_PUT = do_POST  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if authority:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(tls)
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(poll,)).start()
        try:
            yield f"{'https' if authority else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class TokenServers:
    def __init__(self, issue):
        self.issue, self.url = issue, None
        self.impersonations = []
        """(the caller's token, the account, the request)."""

    def key(self, email):
        fields = {"client_email": email, "private_key": _private_key()}
        return json.dumps({"type": "service_account", "token_uri": f"{self.url}/token"} | fields)

    def answer(self, path, headers, body):
        if path == "/token":
            claims = jwt.decode(parse_qs(body)["assertion"][0], verify=False)
            return 200, {"access_token": self.issue(claims["iss"]), "expires_in": 3600}
        account = path.removeprefix("/v1/projects/-/serviceAccounts/").partition(":")[0]
        caller = headers["authorization"].removeprefix("Bearer ")
        self.impersonations.append((caller, account, json.loads(body)))
        if account.startswith("forbidden"):
            return 403, {"error": {"message": "Permission denied"}}
        return 200, {"accessToken": self.issue(account), "expireTime": "2999-01-01T00:00:00Z"}


@contextmanager
def token_servers(issue):
    """`issue(email)` makes the token of an account. This process and its children use them."""
    servers, authority = TokenServers(issue), trustme.CA()
    with (
        serving(servers.answer, authority) as servers.url,
        authority.cert_pem.tempfile() as roots,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("REQUESTS_CA_BUNDLE", roots)
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setenv("GOOGLE_IAM_CREDENTIALS_CUSTOM_ENDPOINT", f"{servers.url}/v1/")
        yield servers


@cache
def _private_key():
    key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
    return key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()).decode()
