"""The jobs that are counted, and the least work that one of their steps could take."""

from dataclasses import dataclass, field

from benchmarks.shapes import SHAPES

LORA_RANK = 16


@dataclass(frozen=True)
class Case:
    model: str
    lora: bool
    ranks: int
    gibibytes: int = 80
    stage: int = 3
    lengths: tuple[int, int, int] = (256, 448, 320)
    """The tokens of every pair's prompt, chosen answer and rejected answer."""
    pairs: int = 32
    """Those in a step, for each rank or group that shares rows. All get as many, so rank 0 stands for all."""
    training: dict = field(default_factory=dict)

    @property
    def sharing(self):
        return self.training.get("sequenceParallel", 1)

    @property
    def is_long(self):
        return self.pairs == 1

    def spec(self):
        per_pod = min(self.ranks, 8)
        return {
            # The plan of short pairs is made without the data, so this bounds them.
            "data": {"maxLength": sum(self.lengths)},
            "training": {"globalBatchSize": self.pairs * self.ranks // self.sharing, "maxSteps": 1} | self.training,
            "workers": {"replicas": self.ranks // per_pod, "gpusPerReplica": per_pod},
            "zero": {"stage": self.stage},
        } | ({"lora": {"rank": LORA_RANK}} if self.lora else {})

    def least_flops(self):
        """Of a rank's matmuls in one step, from the model's sizes alone. docs/planning.md has the formula."""
        shape, (prompt, chosen, rejected) = SHAPES[self.model], self.lengths
        layers, width, inner = shape["num_hidden_layers"], shape["hidden_size"], shape["intermediate_size"]
        keys = width // shape["num_attention_heads"] * shape["num_key_value_heads"]
        first = [(width, width), (width, keys), (width, keys)]
        matrices = [*first, (width, width), (width, inner), (width, inner), (inner, width)]
        # An answer's last token predicts nothing, so it need not be read.
        tokens, scored = prompt + chosen + rejected - 2, chosen + rejected
        # Forward, the input's gradient, and the weight's if it trains: a multiplication and an addition each.
        factor = 4 if self.lora else 6
        linear = factor * layers * sum(rows * columns for rows, columns in matrices)
        if self.lora:
            linear += 6 * layers * LORA_RANK * sum(map(sum, matrices))
            # Under a frozen embedding, the first layer's input needs no gradient.
            linear -= 2 * sum(rows * (columns + LORA_RANK) for rows, columns in first)
        head = factor * width * shape["vocab_size"]
        # Each position sees itself and those before it, and the prompt counts once. Two matmuls forward, four back.
        seen = _triangle(prompt + chosen - 1) + _triangle(prompt + rejected - 1) - _triangle(prompt)
        return self.pairs * (linear * tokens + head * scored + 12 * layers * width * seen) / self.sharing


def _triangle(length):
    return length * (length + 1) // 2


CASES = {
    "7b-lora": Case("7b", lora=True, ranks=1),
    "7b-lora-8": Case("7b", lora=True, ranks=8),
    "7b-lora-22gib": Case("7b", lora=True, ranks=1, gibibytes=22),
    "7b-lora-26gib": Case("7b", lora=True, ranks=1, gibibytes=26),
    "7b-all-stage-2": Case("7b", lora=False, ranks=8, stage=2),
    "14b-all": Case("14b", lora=False, ranks=16),
    "70b-lora": Case("70b", lora=True, ranks=8),
    "8b-lora-128k": Case("8b", lora=True, ranks=1, lengths=(64_000, 32_000, 32_000), pairs=1),
    "8b-lora-128k-offloaded": Case(
        "8b", lora=True, ranks=1, lengths=(64_000, 32_000, 32_000), pairs=1, training={"offloadActivations": True}
    ),
    "8b-all-256k": Case(
        "8b", lora=False, ranks=8, lengths=(128_000, 64_000, 64_000), pairs=1, training={"sequenceParallel": 8}
    ),
}
