"""`spec.online`: generating answers during training, and the judge that ranks them."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field, WithJsonSchema

from dpojob_api.schema import Count, Json, Rule, Section
from dpojob_api.spec.judge_roles import JudgeRole
from dpojob_api.spec.locations import CONFIG_MAP, Location, location_rule
from dpojob_api.spec.reserved import refuse_reserved, schema_without
from dpojob_api.spec.workers import Name

_FUNCTION = ".+[.]py:[A-Za-z_][A-Za-z0-9_]*"
_KEY_AND_FUNCTION = "[-._A-Za-z0-9]+:[^:]+"
# No user, password or other query: they would be stored in the open.
_URL = "https?://[^/@?# ]+(/[^?# ]*)?([?]api-version=[-.A-Za-z0-9]+)?"
_JUDGES = ("similarity", "rewardModel", "python", "http")
ObjectName = Annotated[str, Field(max_length=253, pattern="^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")]


class Similarity(Section):
    """A judge that compares each answer with a known good one."""

    column: Name
    """The column with the ground-truth answer, as text or as messages."""


class RewardModel(Section):
    """A judge that scores each answer with a reward model."""

    source: Location
    """A sequence-classification model with one output, or a LoRA adapter that makes one, as a Hub id or a folder."""

    rules = (location_rule("source", hub=True),)


class Python(Section):
    """A judge that is the user's own function."""

    function: Location
    """The function, as FILE.py:NAME. It has the signature of TRL's reward functions. FILE is a pvc:// or s3:// location
    or a path, or with configMap, a key of that ConfigMap."""
    config_map: ObjectName | None = None
    """A ConfigMap in the job's namespace that holds the file."""

    rules = (
        Rule(
            "function",
            "must be FILE.py:NAME, such as judges.py:score",
            f"self.__function__.matches('^{_FUNCTION}$')",
            lambda python: bool(re.fullmatch(_FUNCTION, python.function)),
        ),
        Rule(
            "function",
            "must start with a key of configMap, and no folder",
            f"!has(self.configMap) || self.__function__.matches('^{_KEY_AND_FUNCTION}$')",
            lambda python: python.config_map is None or bool(re.fullmatch(_KEY_AND_FUNCTION, python.function)),
        ),
        location_rule("function"),
    )

    @property
    def name(self) -> str:
        return self.function.rpartition(":")[2]

    @property
    def location(self) -> str:
        file = self.function.rpartition(":")[0]
        return f"{CONFIG_MAP}{self.config_map}/{file}" if self.config_map else file


class SecretKey(Section):
    """One key of a Secret."""

    name: ObjectName
    """The Secret's name, in the job's namespace."""
    key: Name
    """The key to read."""


_OURS = {
    key: (kind, "is set by dpojob") for key, kind in (("model", "string"), ("messages", "array"), ("stream", "boolean"))
}
Parameters = Annotated[
    Json, AfterValidator(lambda given: refuse_reserved(given, _OURS)), WithJsonSchema(schema_without(_OURS))
]


class Http(Section):
    """A judge that is a language model behind a chat API."""

    url: Location
    """The base URL of an OpenAI-compatible API, such as http://judge:8000/v1. With Azure's ?api-version=, the key
    goes in the header api-key."""
    model: Name
    """The model's name at that API."""
    api_key_secret: SecretKey | None = None
    """The Secret that holds the API key. Pods get it as the variable DPOJOB_JUDGE_API_KEY or, for evaluation.judge,
    DPOJOB_EVALUATION_JUDGE_API_KEY. For `dpojob run`, set that variable yourself."""
    instructions: Annotated[str, Field(min_length=1, max_length=65536)] | None = None
    """The criteria that the judge is told to compare answers by. Default: being more correct, helpful and honest."""
    parameters: Parameters | None = None
    """Extra fields for the body of each request, such as max_tokens. temperature is 0, unless it is set here or the
    server refuses it. A field that is null is left out."""
    timeout_seconds: int = Field(default=60, ge=1, le=3600)
    """How long to wait for each reply."""
    retries: int = Field(default=5, ge=0, le=100)
    """How often a request is retried after a timeout, a lost connection, or HTTP 408, 409, 429 or 5xx."""
    concurrency: int = Field(default=16, ge=1, le=1024)
    """The most requests in flight at once, over all ranks. Each rank may always have one, even if that is more."""

    rules = (
        Rule(
            "url",
            "must be http://HOST/PATH or https://HOST/PATH, with no user or password, and no query but api-version",
            f"self.url.matches('^{_URL}$')",
            lambda http: bool(re.fullmatch(_URL, http.url)),
        ),
    )


class Judge(Section):
    """What ranks two answers. Exactly one field is set."""

    similarity: Similarity | None = None
    """Prefer the answer that is closer, by edit similarity, to a ground-truth column."""
    reward_model: RewardModel | None = None
    """Prefer the answer that a reward model scores higher."""
    python: Python | None = None
    """Prefer the answer that your own Python function scores higher."""
    http: Http | None = None
    """Ask a language model behind an OpenAI-compatible API which answer is better. It is asked in both orders, against
    position bias."""

    rules = (
        Rule(
            "similarity",
            f"set exactly one of {', '.join(_JUDGES)}",
            " + ".join(f"(has(self.{kind}) ? 1 : 0)" for kind in _JUDGES) + " == 1",
            lambda judge: [judge.similarity, judge.reward_model, judge.python, judge.http].count(None) == 3,
        ),
    )

    def locations(self, role: JudgeRole) -> dict[str, str]:
        if self.reward_model:
            return {role.reward_model: self.reward_model.source}
        return {role.function: self.python.location} if self.python else {}


class Online(Section):
    """The settings of online DPO."""

    judge: Judge
    """What picks the better of the two answers. Set exactly one kind."""
    max_new_tokens: Count = 128
    """The most tokens to generate for an answer. A prompt must fit in data.maxLength minus this."""
    temperature: float = Field(default=0.9, gt=0)
    """The sampling temperature. No top-k, top-p or penalty applies."""
    gather_weights: bool | None = None
    """Under ZeRO-3, whether each rank holds the whole model while it generates. That is much faster, takes more memory,
    and does not change the answers, apart from rounding in 16 bits. Default: true where the model fits."""
