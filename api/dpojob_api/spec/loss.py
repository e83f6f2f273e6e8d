"""`spec.loss`: the training objective."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from dpojob_api.schema import Rule, Section

TermType = Literal[
    "sigmoid",
    "sigmoid_norm",
    "hinge",
    "ipo",
    "exo_pair",
    "nca_pair",
    "robust",
    "udpo",
    "bco_pair",
    "sppo_hard",
    "aot",
    "aot_unpaired",
    "apo_zero",
    "apo_down",
    "discopop",
    "sft",
    "dpop",
    "simpo",
    "orpo",
]
"""The losses of a pair."""
LossType = Literal[TermType, "kto"]

_SMOOTHED = ["robust", "udpo", "exo_pair", "aot", "aot_unpaired", "simpo"]
WITHOUT_REFERENCE = ["simpo", "orpo"]
NOT_DPO = [*WITHOUT_REFERENCE, "kto"]
BY_QUANTILE = ["aot", "aot_unpaired"]


def pairs_need_reference(types: Iterable[str]) -> bool:
    """Whether a sum of these losses runs a reference. On its own sft does, so that its rewards compare with DPO's."""
    others = set(types) - {"sft"}
    return not others or not others <= set(WITHOUT_REFERENCE)


def cel_uses(types: list[str], loss: str = "self") -> str:
    """`Loss.uses` in CEL. The API server also checks the default, {}, before it has filled in any field."""
    in_terms = f"{loss}.terms.exists(term, term.type in {types})"
    return f"(has({loss}.terms) ? {in_terms} : has({loss}.type) && {loss}.type in {types})"


def _only_for(field: str, name: str, loss_type: str) -> Rule:
    return Rule(
        field,
        f"applies only to the {loss_type} loss",
        f"!has(self.{field}) || {cel_uses([loss_type])}",
        lambda loss: getattr(loss, name) is None or loss.uses([loss_type]),
    )


class Term(Section):
    """One of the losses in a sum."""

    type: TermType
    """The loss, as in loss.type."""
    weight: float = Field(default=1, gt=0)
    """What it is multiplied by."""


class Loss(Section):
    """The loss and its coefficients."""

    type: LossType = "sigmoid"
    """The loss. sigmoid is the original DPO loss, and the others for pairs are named as in TRL, besides dpop. simpo and
    orpo need no reference. sft takes rows with one answer, and kto takes answers that are labelled good or bad."""
    terms: Annotated[list[Term], Field(min_length=1, max_length=8)] | None = None
    """A weighted sum of losses for pairs, in place of type."""
    beta: float = Field(default=0.1, gt=0)
    """DPO's beta, which scales the log-probability ratios in the loss. The higher it is, the closer the model stays to
    the reference model. SimPO's paper uses 2 to 2.5. In ORPO it is lambda, the weight of the odds ratio."""
    label_smoothing: float = Field(default=0, ge=0, lt=1)
    """The share of preference labels that are assumed to be wrong, below 0.5. It applies to the robust, udpo, aot,
    aot_unpaired and simpo losses, and exo_pair needs it above 0."""
    sft_weight: float = Field(default=0, ge=0)
    """The weight of a supervised term that is added to a loss for pairs: the chosen answers' negative log-likelihood
    per token, as in RPO."""
    ld_alpha: Annotated[float, Field(ge=0, le=1)] | None = None
    """LD-DPO's control of length: the weight of the tokens by which a pair's longer answer outlasts the shorter one.
    Default: 1, which is plain DPO."""
    gamma: Annotated[float, Field(ge=0)] | None = None
    """For simpo: the margin by which the chosen answer's reward is to beat the rejected one's. Default: 0.5."""
    dpop_lambda: Annotated[float, Field(ge=0)] | None = None
    """For dpop: the weight of the penalty on a chosen answer that is less likely than under the reference. Default:
    50."""
    desirable_weight: Annotated[float, Field(gt=0)] | None = None
    """For kto: the weight of the answers that are labelled good. Default: 1."""
    undesirable_weight: Annotated[float, Field(gt=0)] | None = None
    """For kto: the weight of the answers that are labelled bad. Default: 1."""
    router_aux_weight: float = Field(default=0, ge=0)
    """For a mixture-of-experts model, the weight of the router's load-balancing loss. It affects the gradient, and is
    left out of the reported loss."""

    # The API server also checks the default, {}, before it has filled in any field.
    rules = (
        # It fills in the type, too, so the default cannot be told from no type.
        Rule(
            "terms",
            "cannot be set together with type",
            "!has(self.terms) || self.type == 'sigmoid'",
            lambda loss: loss.terms is None or loss.type == "sigmoid",
        ),
        # As a maximum, the API server would round 0.5 down before comparing a whole number with it, and refuse 0.
        Rule(
            "labelSmoothing",
            "must be less than 0.5",
            "!has(self.labelSmoothing) || self.labelSmoothing < 0.5",
            lambda loss: loss.label_smoothing < 0.5,
        ),
        Rule(
            "labelSmoothing",
            f"has no effect on this type of loss. Use one of: {', '.join(_SMOOTHED)}",
            f"!has(self.labelSmoothing) || self.labelSmoothing <= 0.0 || {cel_uses(_SMOOTHED)}",
            lambda loss: loss.label_smoothing == 0 or loss.uses(_SMOOTHED),
        ),
        Rule(
            "labelSmoothing",
            "must be above 0 for exo_pair; its paper uses 0.001",
            f"!{cel_uses(['exo_pair'])} || self.labelSmoothing > 0.0",
            lambda loss: not loss.uses(["exo_pair"]) or loss.label_smoothing > 0,
        ),
        Rule(
            "sftWeight",
            "does not apply to kto",
            f"!{cel_uses(['kto'])} || self.sftWeight <= 0.0",
            lambda loss: not (loss.uses(["kto"]) and loss.sft_weight),
        ),
        Rule(
            "ldAlpha",
            "applies only to DPO and its variants, and not to sft, kto, simpo or orpo",
            f"!has(self.ldAlpha) || !({cel_uses(NOT_DPO)}"
            " || (has(self.terms) ? self.terms.all(term, term.type == 'sft') : self.type == 'sft'))",
            lambda loss: loss.ld_alpha is None or not (loss.uses(NOT_DPO) or loss.is_supervised),
        ),
        _only_for("gamma", "gamma", "simpo"),
        _only_for("dpopLambda", "dpop_lambda", "dpop"),
        _only_for("desirableWeight", "desirable_weight", "kto"),
        _only_for("undesirableWeight", "undesirable_weight", "kto"),
    )

    @property
    def types(self) -> list[LossType]:
        return [term.type for term in self.terms] if self.terms else [self.type]

    def uses(self, types: list[str]) -> bool:
        """Whether the loss, or one of its terms, is of one of these types."""
        return any(name in types for name in self.types)

    @property
    def is_supervised(self) -> bool:
        return set(self.types) == {"sft"}

    @property
    def name(self) -> str:
        """The loss in a word, for people."""
        return "+".join("dpo" if name == "sigmoid" else name for name in self.types)
