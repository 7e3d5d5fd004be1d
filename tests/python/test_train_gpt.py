"""examples/train_gpt against Transformers. The program comes from the build of scripts/test."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, GPT2LMHeadModel

PROGRAM = Path(__file__).parents[2] / "build" / "release" / "bin" / "train_gpt"
SEQ = 12
TEXT = (
    "Each rank computes the gradient of its own samples. The ranks add up those gradients, and "
    "each then takes the same step, so that all of them keep the same weights from start to end."
)


def train_gpt(folder, mesh, flags):
    config = {"world_size": int(np.prod(list(mesh.values()))), "mesh": mesh}
    (folder / "world.json").write_text(json.dumps(config))
    command = [PROGRAM, "--config", "world.json", "--logits", "logits", *flags.split()]
    output = subprocess.check_output(command, cwd=folder, text=True, timeout=280)
    return output, torch.from_numpy(np.fromfile(folder / "logits", np.float32))


def logits_of(model, ids):
    """It computes in float64. In float32, PyTorch's own logits are over 1e-4 from these."""
    with torch.no_grad():
        return model.double()(torch.tensor([ids])).logits.flatten().float()


@pytest.fixture(scope="module")
def distilgpt2():
    files = ["config.json", "model.safetensors", "tokenizer*", "vocab.json", "merges.txt"]
    return snapshot_download("distilbert/distilgpt2", allow_patterns=files)


@pytest.fixture
def ids(distilgpt2, tmp_path):
    ids = AutoTokenizer.from_pretrained(distilgpt2)(TEXT).input_ids
    np.array(ids, np.uint16).tofile(tmp_path / "ids")
    return ids


def test_distilgpt2_has_the_logits_of_transformers(distilgpt2, ids, tmp_path):
    flags = f"--model {distilgpt2} --tokens ids --seq {SEQ} --steps 0 --micro-batches 2"
    _, logits = train_gpt(tmp_path, {"pp": 2, "tp": 2}, flags)
    expected = logits_of(GPT2LMHeadModel.from_pretrained(distilgpt2).eval(), ids[:SEQ])
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


def test_distilgpt2_has_the_first_ten_losses_of_transformers(distilgpt2, ids, tmp_path):
    flags = f"--model {distilgpt2} --tokens ids --seq {SEQ} --steps 10 --batch 2 --micro-batches 1"
    output, _ = train_gpt(tmp_path, {"dp": 1}, flags + " --shuffle off --log-every 1")

    model = GPT2LMHeadModel.from_pretrained(distilgpt2).eval()  # This turns dropout off.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    expected = []
    for step in range(10):
        batch = torch.tensor([ids[start : start + SEQ + 1] for start in (2 * step, 2 * step + 1)])
        logits = model(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        expected.append(loss.item())
    losses = [float(loss) for loss in re.findall(r"loss=(\S+)", output)]
    assert losses == pytest.approx(expected, rel=0, abs=1e-4)


def test_an_export_loads_in_transformers_and_in_the_example(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    flags = f"--data text --seq {SEQ} --steps 5 --checkpoint run --export model"
    output, logits = train_gpt(tmp_path, {"fsdp": 2, "pp": 2, "tp": 2}, flags)

    model, problems = GPT2LMHeadModel.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(problems.values())
    expected = logits_of(model.eval(), list(TEXT.encode()[:SEQ]))
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)

    model.save_pretrained(tmp_path / "shards", max_shard_size="200KB")
    assert (tmp_path / "shards" / "model.safetensors.index.json").exists()
    flags = f"--data text --seq {SEQ} --steps 0 --model shards"
    again, _ = train_gpt(tmp_path, {"fsdp": 3, "tp": 3}, flags)
    assert again.split("weights=")[1] == output.split("weights=")[1]
