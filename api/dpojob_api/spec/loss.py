"""`spec.loss`: the training objective."""

from typing import Literal

from pydantic import Field

from dpojob_api.schema import Rule, Section

LossType = Literal[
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
]

_SMOOTHED = ["robust", "udpo", "exo_pair", "aot", "aot_unpaired"]


class Loss(Section):
    """The loss and its coefficients."""

    type: LossType = "sigmoid"
    """The preference loss, by its loss_type in TRL. sigmoid is the original DPO loss."""
    beta: float = Field(default=0.1, gt=0)
    """DPO's beta, which scales the log-probability ratios in the loss. The higher it is, the closer the model stays to
    the reference model."""
    label_smoothing: float = Field(default=0, ge=0, lt=1)
    """The share of preference labels that are assumed to be wrong, below 0.5. It applies to the robust, udpo, aot and
    aot_unpaired losses, and exo_pair needs it above 0."""
    sft_weight: float = Field(default=0, ge=0)
    """The weight of a supervised term that is added to the loss: the chosen answers' negative log-likelihood per token,
    as in RPO."""
    router_aux_weight: float = Field(default=0, ge=0)
    """For a mixture-of-experts model, the weight of the router's load-balancing loss. It affects the gradient, and is
    left out of the reported loss."""

    # The API server also checks the default, {}, before it has filled in any field.
    rules = (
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
            f"!has(self.labelSmoothing) || self.labelSmoothing <= 0.0 || self.type in {_SMOOTHED}",
            lambda loss: loss.label_smoothing == 0 or loss.type in _SMOOTHED,
        ),
        Rule(
            "labelSmoothing",
            "must be above 0 for exo_pair; its paper uses 0.001",
            "!has(self.type) || self.type != 'exo_pair' || self.labelSmoothing > 0.0",
            lambda loss: loss.type != "exo_pair" or loss.label_smoothing > 0,
        ),
    )
