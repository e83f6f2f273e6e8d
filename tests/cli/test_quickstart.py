import json
import shutil
import subprocess
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.export import KEPT, margins_of
from tests.support.command import DPOJOB
from tests.support.manifests import read_metrics

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def test_quickstart_teaches_a_real_model_from_the_hub_what_a_bf16_export_keeps(tmp_path):
    examples, out = shutil.copytree(EXAMPLES, tmp_path / "examples"), tmp_path / "output" / "quickstart"

    printed = subprocess.check_output([DPOJOB, "run", examples / "quickstart.yaml"], text=True)

    before, after = read_metrics(out, "eval")
    assert after["rewardAccuracy"] >= 0.9 and after["loss"] < before["loss"] / 2
    assert (
        "on 2 ranks" in printed
        and "; packed pairs" in printed
        and "under ZeRO-3" in printed
        and f"The model is in {out}/model" in printed
    )
    adapter = json.loads((out / "adapter" / "adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, model = AutoTokenizer.from_pretrained(out / "model"), AutoModelForCausalLM.from_pretrained(out / "model")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**inputs, max_new_tokens=12)[0])

    file, narrow = examples / "quickstart.yaml", tmp_path / "bf16"
    file.write_text(file.read_text() + "    dtype: bf16\n")
    subprocess.check_call([DPOJOB, "export", file, "--to", narrow])
    learned, kept, by_peft = (margins.mean() for margins in margins_of(adapter["base_model_name_or_path"], narrow))
    assert by_peft / learned < KEPT[0] <= kept / learned <= KEPT[1]
