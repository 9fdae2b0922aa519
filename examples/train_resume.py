"""Trains a tiny model, stops, resumes from a checkpoint, and gets the losses of an unbroken run.

    pip install '.[torch]'
    python examples/train_resume.py DATASET

DATASET is the output of any `preshuffle build`.
"""

import sys
import tempfile
from pathlib import Path

import torch

from preshuffle.torch import build_dataloader

STEPS, STOP_AFTER = 12, 5
# Ids are folded into this many classes, which keeps the model tiny for any tokenizer.
CLASSES = 512


def loss_of(model, batch):
    logits = model(batch["input_ids"][:, :-1] % CLASSES)
    labels = batch["labels"][:, 1:]
    counted = labels != -100
    return torch.nn.functional.cross_entropy(logits[counted], labels[counted] % CLASSES)


def train(dataset, checkpoint, steps, num_workers):
    """Trains for `steps` more steps, from the checkpoint if there is one. Returns the losses."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Embedding(CLASSES, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, CLASSES)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    loader = build_dataloader(dataset, 4, shuffle_seed=1, num_workers=num_workers)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        torch.set_rng_state(saved["random"])

    losses = []
    while len(losses) < steps:  # Each loop over the loader ends with its epoch.
        for batch in loader:
            loss = loss_of(model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if len(losses) == steps:
                break

    saved = {name: part.state_dict() for name, part in parts.items()}
    torch.save(saved | {"random": torch.get_rng_state()}, checkpoint)
    return losses


def main(dataset):
    with tempfile.TemporaryDirectory() as folder:
        unbroken = train(dataset, Path(folder, "unbroken.pt"), STEPS, num_workers=0)
        resumed = train(dataset, Path(folder, "broken.pt"), STOP_AFTER, num_workers=2)
        resumed += train(dataset, Path(folder, "broken.pt"), STEPS - STOP_AFTER, num_workers=1)
    print("step  unbroken   resumed")
    for step, (expected, found) in enumerate(zip(unbroken, resumed, strict=True)):
        print(f"{step:4}  {expected:8.5f}  {found:8.5f}")
    if resumed != unbroken:
        raise SystemExit("The losses differ.")
    print(f"Stopped after {STOP_AFTER} steps and resumed: the same losses.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    main(sys.argv[1])
