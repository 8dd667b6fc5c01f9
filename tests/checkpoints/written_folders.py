"""Tiny random models as other tools wrote them, with the float32 logits that those tools computed for `TOKENS`.

mixed    llm-compressor 0.15.0, with another config group for each projection; activations were left unrounded
ordered  llm-compressor 0.8.1: GPTQ, asymmetric, `actorder="group"`
nf4      bitsandbytes 0.51.0, with double quantisation; the blocks of `gate_proj` and `up_proj` span two rows
fp8      the block quantiser and the reader of transformers 5.21, with blocks of 16 by 32
experts  llm-compressor 0.15.0: GPT-OSS in asymmetric int4, with each expert's layers and biases apart
mxfp4    the codes of torchao's `to_mx` in GPT-OSS's layout, and the reader of transformers 5.21
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

WRITTEN = Path(__file__).with_name("written")
TOKENS = torch.arange(12)[None] * 7 % 48


def their_logits(name):
    return load_file(WRITTEN / "logits.safetensors")[name]


def tensors_of(name):
    return load_file(WRITTEN / name / "model.safetensors")


def edited(name, path, settings=None, tensors=None):
    """A copy. Keys of `settings` are dotted paths in `quantization_config`, and a tensor of None is removed."""
    config = json.loads((WRITTEN / name / "config.json").read_text())
    for key, value in (settings or {}).items():
        *outer, last = key.split(".")
        holder = config["quantization_config"]
        for step in outer:
            holder = holder[step]
        holder[last] = value
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(config))
    kept = {key: value.clone() for key, value in (tensors_of(name) | (tensors or {})).items() if value is not None}
    save_file(kept, path / "model.safetensors")
    return path
