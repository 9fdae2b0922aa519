"""Inserts canaries 0, 4 and 64 times, trains a tiny model on base and twin, and compares them.

    pip install '.[torch]'
    python examples/memorisation.py BASE TWIN

BASE is the output of any `preshuffle build` with 600 rows or more. TWIN is written.
"""

import json
import random
import sys
import tempfile

import numpy as np
import torch
from transformers import AutoTokenizer, GPTNeoXConfig, GPTNeoXForCausalLM

import preshuffle
from pipeline.cli import main
from preshuffle.torch import build_dataloader

base, twin = sys.argv[1:]
choose, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(f"{base}/tokenizer")
# Random words of the base's own, so that the canaries share no pattern that a model could learn.
known = np.unique(np.concatenate(list(preshuffle.Dataset(base))))
words = [word for word in map(tokenizer.decode, known) if word[:1] == " " and word[1:].isalpha()]
canaries = [{"text": "".join(choose.sample(words, 12)), "copies": n} for n in [0, 4, 64] * 4]
with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
    print(*map(json.dumps, canaries), sep="\n", file=file, flush=True)
    if status := main(["edit", base, "--output", twin, "--insert", file.name]):
        sys.exit(status)
texts = [canary["text"] for canary in canaries]
assert [found.count for found in preshuffle.find(twin, texts)] == [0, 4, 64] * 4

# The model knows only the ids that occur, which keeps it tiny.
known = np.union1d(known, np.concatenate(tokenizer(texts).input_ids))


def loss_of(model, ids, mask=1):
    ids = torch.from_numpy(known.searchsorted(np.asarray(ids)))
    return model(ids, labels=ids.masked_fill(torch.as_tensor(mask) == 0, -100)).loss


def canary_losses(dataset):
    """Both models start from the same weights, and see the same batches but for the canaries."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    model = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=len(known), num_hidden_layers=1, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
    for batch in build_dataloader(dataset):
        loss_of(model, batch["input_ids"], batch["attention_mask"]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return np.array([loss_of(model, [ids]).item() for ids in tokenizer(texts).input_ids])


losses = [canary_losses(dataset).reshape(4, 3).mean(axis=0) for dataset in (base, twin)]
print("copies  base  twin")
for copies, on_base, on_twin in zip([0, 4, 64], *losses, strict=True):
    print(f"{copies:6} {on_base:5.2f} {on_twin:5.2f}")
