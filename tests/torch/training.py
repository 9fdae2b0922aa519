"""Trains tiny models with real Trainer and Accelerate, here or as one of two gloo processes."""

import datetime
import json
import os
import subprocess
import sys
from pathlib import Path

import accelerate
import torch
import transformers

from preshuffle.hf import trainer_inputs
from preshuffle.torch import build_dataloader

STEPS, STOP = 6, 3
SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}


def new_model(kind="llama", **changes):
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_head": 2} if kind == "gpt2" else SIZES
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=50_304, num_hidden_layers=2, **sizes | changes
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def new_args(folder, **changes):
    usual = {"max_steps": STEPS, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "logging_steps": 1}
    return transformers.TrainingArguments(str(folder), **usual | quiet | changes)


def watch(model, step):
    """Returns the rows that the model is given: by `step()` in training, and else under "eval"."""
    seen = {}

    def record(module, _, inputs):
        key = str(step()) if module.training else "eval"
        seen.setdefault(key, []).append(inputs["input_ids"].tolist())

    model.register_forward_pre_hook(record, with_kwargs=True)
    return seen


def with_trainer(dataset, folder, resume, **changes):
    model = new_model(attention_dropout=0.1)
    args = new_args(folder, save_steps=STOP, per_device_eval_batch_size=3, **changes)
    trainer = transformers.Trainer(model=model, **trainer_inputs(dataset, args))
    seen = watch(model, lambda: trainer.state.global_step)
    trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-{STOP}" if resume else None)
    losses = {str(log["step"] - 1): log["loss"] for log in trainer.state.log_history[:-1]}
    if trainer.eval_dataset and not resume:
        trainer.evaluate()
    return {"seen": seen, "losses": {step: losses[step] for step in seen if step != "eval"}}


def with_accelerate(dataset, folder, resume):
    accelerator = accelerate.Accelerator(cpu=True)
    loader = build_dataloader(dataset, micro_batch_size=2, device=accelerator.device)
    accelerator.gradient_accumulation_steps = loader.accumulation_steps
    model = new_model(attention_dropout=0.1)
    step, losses = STOP if resume else 0, {}
    seen = watch(model, lambda: step)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if resume:
        accelerator.load_state(f"{folder}/state")
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        losses.setdefault(str(step), []).append(loss.item())
        step += accelerator.sync_gradients
        if accelerator.sync_gradients and step == STOP:
            accelerator.save_state(f"{folder}/state")
        if step == STEPS:
            break
    accelerator.wait_for_everyone()
    return {"seen": seen, "losses": losses}


ROUTES = {"trainer": with_trainer, "accelerate": with_accelerate}


def run_routes(dataset, folder):
    """Runs each route unbroken, and then again from its checkpoint."""
    return {
        name: [route(dataset, f"{folder}/{name}", resume) for resume in (False, True)]
        for name, route in ROUTES.items()
    }


def run_on_two_ranks(dataset, folder):
    variables = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__, dataset, folder],
            env=os.environ | variables | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


if __name__ == "__main__":
    dataset, folder, rank = *sys.argv[1:], int(os.environ["RANK"])
    meeting, patience = f"file://{folder}/rendezvous", datetime.timedelta(seconds=100)
    torch.distributed.init_process_group("gloo", meeting, patience, world_size=2, rank=rank)
    Path(f"{folder}/{rank}.json").write_text(json.dumps(run_routes(dataset, folder)))
    torch.distributed.destroy_process_group()
