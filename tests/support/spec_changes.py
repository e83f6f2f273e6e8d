"""Changes to a spec that a suspended job allows."""

WHILE_SUSPENDED = {
    "workers": {"podTemplate": {"spec": {"nodeName": "b"}}},
    "timeouts": {"stallSeconds": 5},
    "checkpoint": {"everySteps": 5},
    "evaluation": {"prompts": 4},
    "zero": {"overrides": {"steps_per_print": 2}},
    "data.eval": {"split": "other"},
    "online.gatherWeights": False,
    "training.microBatchTokens": 5,
    "training.gradientCheckpointing": True,
    "training.offloadActivations": True,
    "training.sequenceParallel": 1,
    "training.packing": False,
    "training.evalEverySteps": 5,
    "training.reportTo": ["tensorboard"],
    "output.dtype": "fp32",
    "output.mergeAdapter": False,
    "output.hub": {"repo": "org/tuned"},
}
# Optional sections, which a spec must already have for the changes inside them.
ONLINE = {"judge": {"similarity": {"column": "chosen"}}}
HELD_OUT = {"source": "pvc://work/eval.jsonl"}
