"""Tiny models, a tokenizer and preference pairs, all made on the spot."""

import json
import random

WORDS = "the a cat dog sun rain runs sleeps sings under over red green small big today why how".split()  # noqa: SIM905
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_GQA = _SIZES | {"num_key_value_heads": 2, "head_dim": 8}
_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": _GQA | {"tie_word_embeddings": True},
    "qwen3": _GQA | {"tie_word_embeddings": False},
    "mistral": _GQA | {"sliding_window": 5},
    "gemma2": _GQA | _MIXED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "mixtral": _GQA | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "olmoe": _SIZES | {"num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2},
    "gemma3_text": _GQA | _MIXED,
    "qwen3_moe": _GQA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "glm4_moe": _GQA | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt_neox": _SIZES,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "lfm2": _SIZES | {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
}


def make_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([*WORDS, *(f" {word}" for word in WORDS), " please", " no", "user", "assistant"], trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


def save_model(folder, architecture="llama", seed=0, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = make_tokenizer()
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    # Large first weights, so that attention is far from uniform and a wrong mask shows.
    settings = tokens | {"initializer_range": 0.2} | ARCHITECTURES.get(architecture, {}) | changes
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_adapter(folder, base, save_embedding_layers="auto", **settings):
    """Saves an adapter as PEFT does after training, with every tensor moved from its first value."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(1)
    config = LoraConfig(
        **{"task_type": "CAUSAL_LM", "r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return folder


def text_rows(count, seed=0):
    """Pairs of uneven lengths, with something to learn: the chosen answer says please."""
    chance = random.Random(seed)

    def words(most):
        return " ".join(chance.choices(WORDS, k=chance.randint(1, most)))

    return [{"prompt": words(14), "chosen": f" please {words(8)}", "rejected": f" no {words(8)}"} for _ in range(count)]


def labelled_rows(count, seed=0):
    """Single answers, of which those that say please are good. No two neighbours have the same prompt."""
    rows = ((number, number % 5 < 3, row) for number, row in enumerate(text_rows(count, seed)))
    return [
        {
            "prompt": f"{WORDS[number % 18]} {row['prompt']}",
            "completion": row["chosen" if good else "rejected"],
            "label": good,
        }
        for number, good, row in rows
    ]


def answer_rows(count, seed=0):
    return [{"prompt": row["prompt"], "completion": row["chosen"]} for row in text_rows(count, seed)]


def as_chat(row):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {name: [{"role": role, "content": row[name].strip()}] for name, role in roles.items()}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
