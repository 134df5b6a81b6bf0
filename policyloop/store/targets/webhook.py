"""A webhook: a notice is posted, signed by the Standard Webhooks scheme. The letter stays in the store.

urllib makes the request because httpx logs each URL, and a webhook's path is often a secret.
"""

import hmac
import re
import time
from base64 import b64decode, b64encode
from hashlib import sha256
from http import HTTPStatus
from ipaddress import ip_address
from urllib import request
from urllib.parse import unquote, urlsplit

import httpx2

from policyloop.policy.targets import SECRET
from policyloop.store.letter import Letter
from policyloop.store.notice import notice

TIMEOUT = 15  # seconds
MIN_KEY_BYTES = 24
_NEW_SECRET = 'make one with: echo "whsec_$(openssl rand -base64 32)"'


class Target:
    def __init__(self, url: str) -> None:
        address, _, secrets = url.partition(SECRET)
        address = address.strip()
        self._keys = [_key(secret) for secret in secrets.split() or [""]]  # several, while one replaces another
        parts = urlsplit(address)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("a webhook's URL looks like https://HOST/PATH")
        if re.search(r"[^!-~]", address):
            raise ValueError("a webhook's URL has a space or a character that is not ASCII: percent-encode it")
        if parts.scheme == "http" and not _is_loopback(parts.hostname):
            raise ValueError("a webhook's URL must be https:, unless its host is this machine")
        if re.fullmatch(r"(.+\.)?(sqs|queue)\.(.+\.)?amazonaws\.com(\.cn)?", parts.hostname):
            raise ValueError("an SQS queue takes no `secret`")
        self._url = parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="").geturl()
        self._headers = {"content-type": "application/json", "user-agent": "policyloop"}
        if parts.username:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            self._headers["authorization"] = f"Basic {b64encode(login.encode()).decode()}"
        self._is_local = _is_loopback(parts.hostname)
        self._opener: request.OpenerDirector | None = None

    def send(self, letter: Letter, *, stored: bool) -> None:
        body = notice(letter, stored=stored).encode()
        # The same on each try, and another for a later state of the letter.
        message_id = "msg_" + sha256(f"{letter['id']} {letter['created_at']}".encode()).hexdigest()[:32]
        timestamp = str(int(time.time()))
        signed = f"{message_id}.{timestamp}.".encode() + body
        signatures = " ".join(f"v1,{b64encode(hmac.digest(key, signed, 'sha256')).decode()}" for key in self._keys)
        headers = {"webhook-id": message_id, "webhook-timestamp": timestamp, "webhook-signature": signatures}
        self._opener = self._opener or self._open()
        with self._opener.open(request.Request(self._url, body, self._headers | headers), timeout=TIMEOUT) as response:
            status = response.status  # the rest of the answer is not read: it could quote a secret
        if HTTPStatus.MULTIPLE_CHOICES <= status < HTTPStatus.BAD_REQUEST:
            raise ConnectionError(f"it answered {status}, and no redirect is followed: give the final URL")
        if not HTTPStatus.OK <= status < HTTPStatus.MULTIPLE_CHOICES:
            raise ConnectionError(f"it answered {status}")
        if not stored:
            raise ValueError("it was told of the letter, but a webhook is sent no conversation")

    def close(self) -> None:
        pass

    def _open(self) -> request.OpenerDirector:
        """With none of the default handlers, so that nothing follows a redirect."""
        opener = request.OpenerDirector()
        opener.add_handler(request.HTTPHandler())
        opener.add_handler(request.HTTPSHandler(context=httpx2.create_ssl_context()))
        if not self._is_local:
            opener.add_handler(request.ProxyHandler())
        return opener


def _key(secret: str) -> bytes:
    text = secret.removeprefix("whsec_").rstrip("=")
    try:
        key = b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise ValueError(f"a webhook's secret is whsec_ and then base64; {_NEW_SECRET}") from None
    if len(key) < MIN_KEY_BYTES:
        raise ValueError(f"a webhook's secret must have {MIN_KEY_BYTES} bytes or more; {_NEW_SECRET}")
    return key


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
