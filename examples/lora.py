"""Three clinics fine-tune distilgpt2 with PEFT's LoRA, and average their adapters under encryption.

Only the adapter travels. Each clinic's notes are made up from a template of its own, and the loss
is measured on other notes from all three. The first run downloads the model, 350 MB.
"""

import argparse
import itertools
import random
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import secagg
from secagg.torch import get_weights, set_weights

BASE = "distilbert/distilgpt2"
CLINICS = {
    "Cardiology: {} with {}; order {}.": (
        ["chest pain", "palpitations", "fainting", "leg swelling"],
        ["a murmur", "high pressure", "a slow pulse"],
        ["an ECG", "an echo", "blood tests"],
    ),
    "Dermatology: {} on the {}; apply {}.": (
        ["a rash", "a blister", "dry skin", "an ulcer"],
        ["arm", "scalp", "back"],
        ["a cream", "a dressing", "an ointment"],
    ),
    "Orthopaedics: {} of the {}; advise {}.": (
        ["a sprain", "a fracture", "stiffness", "arthritis"],
        ["knee", "wrist", "ankle"],
        ["rest", "a splint", "exercises"],
    ),
}
HELD_OUT, BATCH = 4, 4  # notes from each clinic


def notes():
    """Return each clinic's training notes, and the held-out notes of all clinics together."""
    own, held_out = [], []
    for template, choices in CLINICS.items():
        texts = [template.format(*words) for words in itertools.product(*choices)]
        random.Random(0).shuffle(texts)
        held_out += texts[:HELD_OUT]
        own.append(texts[HELD_OUT:])
    return own, held_out


def loss_of(model, tokenizer, texts):
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    logits = model(**batch).logits[:, :-1].float()
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())


@torch.no_grad()
def evaluate(model, tokenizer, texts):
    return loss_of(model.eval(), tokenizer, texts).item()


def train(model, start, tokenizer, texts, steps):
    """Train one clinic's adapter, and return it. The clinics share one copy of the base model."""
    set_weights(model, start)
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-3)
    for _ in range(steps):
        optimiser.zero_grad()
        loss_of(model.train(), tokenizer, random.sample(texts, BATCH)).backward()
        optimiser.step()
    return get_weights(model, trainable_only=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="training steps a clinic and round")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--bits", type=int, help="send this many bits a value, such as 8")
    parser.add_argument("--model", default=BASE, help="a GPT-2's name on the hub, or its folder")
    parser.add_argument("--output", type=Path, default=Path("out/adapter"))
    options = parser.parse_args(arguments)
    if min(options.rounds, options.steps) < 1:
        parser.error("--rounds and --steps must be 1 or more")
    random.seed(0)
    torch.manual_seed(0)

    def base():
        return AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(base(), lora, autocast_adapter_dtype=False)
    own, held_out = notes()
    print(f"Before: loss {(before := evaluate(model, tokenizer, held_out)):.2f}")
    for number in range(1, options.rounds + 1):
        start = get_weights(model, trainable_only=True)
        result = secagg.aggregate(
            (train(model, start, tokenizer, texts, options.steps) for texts in own),
            degrees=[len(texts) for texts in own],
            reference=start,
            bits=options.bits,
        )
        set_weights(model, result.weights)
        print(
            f"Round {number}: loss {evaluate(model, tokenizer, held_out):.2f}; each clinic sent "
            f"{start.layout.size:,} values in {result.upload_bytes:,} bytes"
        )
    model.save_pretrained(options.output)
    loaded = PeftModel.from_pretrained(base(), options.output, autocast_adapter_dtype=False)
    after = evaluate(loaded, tokenizer, held_out)
    print(f"Loaded again from {options.output}: loss {after:.2f}")
    return before, after


if __name__ == "__main__":
    main()
