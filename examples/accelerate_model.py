"""Accelerates real models from Hugging Face, checks them against themselves, and ranks the quantised formats.

    python -m examples.accelerate_model [--model NAME ...] [--device cuda] [--text FILE] [--tokens 2048]

The default text is from the Python Language Reference that comes with Python (Python Software Foundation, PSF License).
"""

import argparse
import copy
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from tqdm.auto import tqdm

import tile_dsl
import tile_ops
from tile_ops.quant import FORMATS

MODELS = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "Water boils at one hundred degrees, and freezes at"]
TOPICS = "objects", "naming", "exceptions", "types"
WINDOW = 512  # tokens
TORCH_OPERATORS = "linear", "addmm", "mm", "bmm", "layer_norm", "rsqrt", "softmax", "scaled_dot_product_attention"


def load(name, device):
    """In float32 and without dropout, whose draws differ between torch and our attention."""
    config = transformers.AutoConfig.from_pretrained(name)
    config.update({key: 0.0 for key in vars(config) if key.endswith(("pdrop", "_dropout"))})
    model = transformers.AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model.to(device), tokenizer


@torch.no_grad()
def compile_kernels(model, inputs):
    """Optional: each kernel would otherwise compile at its first call."""
    with tqdm(desc="Compiling", unit="kernel", leave=False, disable=None) as bar:

        def show(done, started):
            bar.total, bar.n = started, done
            bar.refresh()

        with tile_dsl.compile_ahead(show):
            model(**inputs)


@torch.no_grad()
def check_logits(reference, model, inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = model(**inputs).logits
    wanted, is_token = reference(**inputs).logits, inputs["attention_mask"].bool()
    error = ((found - wanted)[is_token].abs().max() / wanted[is_token].abs().max()).item()
    print(f"Logits differ by {error:.1e} of the largest.")
    assert error < 1e-4

    counts = Counter(event.name for event in profile.events() if getattr(event.cpu_parent, "name", "") != event.name)
    print("The profiler saw:", {name: count for name, count in counts.items() if name.startswith("tile::")})
    # Some versions of transformers make the rotary tables with one small matmul.
    assert sum(counts[f"aten::{name}"] for name in TORCH_OPERATORS) <= min(counts["aten::cos"], 1)


def check_generation(reference, model, inputs, tokenizer, length=16):
    options = {"max_new_tokens": length, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    wanted, found = (each.generate(**inputs, **options) for each in (reference, model))
    assert torch.equal(found, wanted)
    print("The same tokens for a padded batch:", tokenizer.batch_decode(found, skip_special_tokens=True))


def fine_tune(model, batches):
    optimiser, losses = torch.optim.AdamW(model.train().parameters(), lr=5e-5), []
    for tokens in tqdm(batches, "Training", leave=False, disable=None):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


def check_fine_tune(reference, tokens):
    batches = [*tokens[:256].view(2, 2, 64)] * 3
    wanted = fine_tune(copy.deepcopy(reference), batches)
    found = fine_tune(tile_ops.accelerate(copy.deepcopy(reference)), batches)
    for title, losses in (("torch", wanted), ("tile", found)):
        print(f"Losses, {title:5}:", " ".join(f"{loss:.4f}" for loss in losses))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=0)


@torch.no_grad()
def predictions(model, windows):
    """The log-probability of each token of the vocabulary at each place. On a GPU quantised layers take 16 bits."""
    with torch.autocast(windows.device.type, torch.float16, enabled=windows.is_cuda):
        for window in tqdm(windows, "Reading", leave=False, disable=None):
            yield model(window[None, :-1], use_cache=False).logits[0].float().log_softmax(-1)


def rank_formats(reference, tokens):
    """The divergence from the dense model's predictions needs far less text than perplexity to rank formats."""
    windows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)
    dense = list(predictions(reference, windows))
    print(f"Over {windows.numel()} tokens:\n  format  perplexity  divergence")
    for format in (None, *FORMATS):
        found = (
            predictions(tile_ops.accelerate(copy.deepcopy(reference), quantize=format), windows) if format else dense
        )
        sums = torch.zeros(2, device=tokens.device)
        for window, ours, theirs in zip(windows, found, dense, strict=True):
            sums[0] -= ours.gather(1, window[1:, None]).mean()
            sums[1] += (theirs.exp() * (theirs - ours)).sum(1).mean()
        loss, divergence = sums / len(windows)
        print(f"  {format or 'dense':6}  {loss.exp():10.2f}  {divergence:10.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", nargs="+", default=MODELS, help="names on Hugging Face, or folders")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to measure perplexity on")
    parser.add_argument("--tokens", type=int, default=4 * WINDOW, help="how much of the text to use")
    arguments = parser.parse_args()
    text = arguments.text.read_text("utf-8-sig") if arguments.text else " ".join(topics[name] for name in TOPICS)

    for name in arguments.model:
        reference, tokenizer = load(name, arguments.device)
        tokens = tokenizer(" ".join(text.split()), truncation=True, max_length=max(arguments.tokens, 1)).input_ids
        if len(tokens) < WINDOW:
            parser.error(f"--text and --tokens give {len(tokens)} tokens; at least {WINDOW} are needed")
        tokens = torch.tensor(tokens, device=arguments.device)
        inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(arguments.device)

        model = tile_ops.accelerate(copy.deepcopy(reference))
        print(f"\n{name}\n{tile_ops.report(model)}")
        compile_kernels(model, inputs)
        check_logits(reference, model, inputs)
        check_generation(reference, model, inputs, tokenizer)
        check_fine_tune(reference, tokens)
        rank_formats(reference, tokens)


if __name__ == "__main__":
    main()
