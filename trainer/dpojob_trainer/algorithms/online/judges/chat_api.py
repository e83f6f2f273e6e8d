"""One request to an OpenAI-compatible API, with its retries.

urllib3's own retries would stop at the headers, know no limit for a whole reply, and refuse a Retry-After of 0.5.
"""

import contextlib
import email.utils
import json
import os
import random
import re
import time

import requests
import tenacity
import urllib3
from requests.adapters import HTTPAdapter

from dpojob_api.spec.online import API_KEY_VARIABLE, Http
from dpojob_api.status.failures import JobError, Reason

FIELD = "online.judge.http"
_RETRYABLE = (408, 409, 429, *range(500, 600))
_LONGEST_PAUSE, _LONGEST_WAIT = 30, 300
_REMEDIES = {
    401: f"Check the key in apiKeySecret, or in {API_KEY_VARIABLE}.",
    403: "Check that the key may use this model.",
    404: "Check url and model. The URL usually ends in /v1.",
}


class NoReply(Exception):
    """A request that brought no usable reply."""

    def __init__(self, problem: str, *, retryable: bool = False, retry_after: str = "") -> None:
        super().__init__(problem)
        self.retryable, self.retry_after = retryable, retry_after


def _problem(state: tenacity.RetryCallState) -> NoReply:
    problem = state.outcome and state.outcome.exception()
    assert isinstance(problem, NoReply)
    return problem


def _pause(state: tenacity.RetryCallState) -> float:
    """The seconds before the next try: those of the server's Retry-After, or else a backoff with jitter."""
    retry_after, tries, asked = _problem(state).retry_after, state.attempt_number, 0.0
    with contextlib.suppress(ValueError):
        is_number = re.fullmatch(r"\s*[\d.]+\s*", retry_after)
        asked = (
            float(retry_after)
            if is_number
            else email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
        )
    return min(asked, _LONGEST_WAIT) if asked > 0 else min(_LONGEST_PAUSE, 2.0 ** (tries - 2)) * random.uniform(1, 1.5)


class ChatApi:
    """The client of an `online.judge.http` server. Threads can share it."""

    def __init__(self, http: Http, connections: int) -> None:
        self._http, self.url = http, http.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if (http.api_key_secret and not self._key) or not re.fullmatch(r"[ -~]*", self._key):
            message = f"{FIELD}.apiKeySecret: {API_KEY_VARIABLE} must hold the key, as one line of plain text."
            raise JobError(Reason.BAD_JUDGE, message)
        self._session = requests.Session()
        self._session.mount(self.url, HTTPAdapter(pool_maxsize=connections))
        self.due = 0.0
        """When every try and pause that has begun should be over."""
        self._spoke = -float(_LONGEST_PAUSE)

    def excerpt(self, text: str) -> str:
        """The start of a server's text, on one line. The key is hidden, because servers quote one that they refuse."""
        return " ".join((text.replace(self._key, "***") if self._key else text).split())[:300]

    def _post(self, question: str) -> tuple[requests.Response, str]:
        http, body = self._http, b""
        deadline = time.monotonic() + http.timeout_seconds
        self.due = max(self.due, deadline + http.timeout_seconds)
        # Some models' templates refuse a system message.
        messages = [{"role": "user", "content": question}]
        with self._session.post(
            self.url,
            json={"temperature": 0, **(http.parameters or {}), "model": http.model, "messages": messages},
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=http.timeout_seconds,
            allow_redirects=False,
            stream=True,
        ) as response:
            while part := response.raw.read1(2**16, decode_content=True):
                body += part
                if time.monotonic() > deadline:
                    raise requests.Timeout(f"it took longer than timeoutSeconds ({http.timeout_seconds})")
        return response, body.decode(errors="replace")

    def _try(self, question: str) -> str:
        try:
            response, body = self._post(question)
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            cause = getattr(error.args[0], "reason", error) if error.args else error
            raise NoReply(f"no reply from {self.url}: {self.excerpt(str(cause))}", retryable=True) from None
        status = response.status_code
        problem = f"{self.url} answers HTTP {status}: {self.excerpt(body)}"
        if remedy := _REMEDIES.get(status, "Give the URL that it redirects to." if response.is_redirect else None):
            raise JobError(Reason.BAD_JUDGE, f"{FIELD}: {problem} {remedy}")
        if status != 200:
            raise NoReply(problem, retryable=status in _RETRYABLE, retry_after=response.headers.get("Retry-After", ""))
        try:
            return str(json.loads(body)["choices"][0]["message"].get("content") or "")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise NoReply(f"{self.url} answers with no chat completion: {self.excerpt(body)}") from None

    def _report_wait(self, state: tenacity.RetryCallState) -> None:
        now, pause = time.monotonic(), state.upcoming_sleep
        self.due = max(self.due, now + pause)
        if now - self._spoke > _LONGEST_PAUSE:
            self._spoke = now
            print(f"Trying the judge again in {pause:.0f}s, as {_problem(state)}", flush=True)

    def reply(self, question: str) -> str:
        """The model's reply to one user message. Raises NoReply once the retries are spent."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, NoReply) and error.retryable),
            stop=tenacity.stop_after_attempt(self._http.retries + 1),
            wait=_pause,
            before_sleep=self._report_wait,
            reraise=True,
        )
        return retrying(self._try, question)
