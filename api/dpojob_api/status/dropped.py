"""Why rows are left out, in plain words. The keys are those of `status.training.data.dropped`."""

from collections.abc import Mapping

MEANINGS = {
    "filtered": "fails a test in data.filters",
    "noFilterValue": "has no value in a column that data.filters tests",
    "tie": "neither answer is preferred",
    "emptyAnswer": "an answer is blank",
    "emptyPrompt": "the prompt is blank",
    "differentPrompts": "the two answers follow different prompts",
    "identical": "the two answers are the same",
    "identicalOnceTruncated": "the answers differ only past data.maxLength",
    "noScore": "fewer than two answers have a score",
    "noLabel": "the answer is labelled neither good nor bad",
    "zeroWeight": "its weight is 0",
    "scoreGap": "the scores differ by no more than data.minScoreGap",
    "controlTokens": "the text holds a token that opens or ends a turn",
    "tooLong": "over the length limit even without its oldest turns",
    "alsoTrained": "held out, but its prompt is in the training data too",
    "overMaxSamples": "comes after the last row that data.maxSamples takes",
}


def explain_dropped(dropped: Mapping[str, int]) -> list[str]:
    """For each reason, its count and its meaning. A newer trainer may give a reason that is not known here."""
    return [
        f"{count:,} {reason}" + (f" ({MEANINGS[reason]})" if reason in MEANINGS else "")
        for reason, count in dropped.items()
    ]
