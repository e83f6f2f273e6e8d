"""Work that every rank would do alike, done once in the process that they are forked from."""

# DeepSpeed imports this only as an engine starts.
import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

get_checkpoint_conversion_mapping("llama")
