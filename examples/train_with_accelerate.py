"""Takes five more steps each time: accelerate launch train_with_accelerate.py DATASET STATE"""

import os
import sys

import torch
from accelerate import Accelerator
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

from preshuffle import Dataset
from preshuffle.torch import build_dataloader

dataset, state = Dataset(sys.argv[1]), sys.argv[2]
accelerator = Accelerator()  # First, so that the loader finds its rank.
loader = build_dataloader(dataset, micro_batch_size=2, device=accelerator.device)
accelerator.gradient_accumulation_steps = loader.accumulation_steps

sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
model = GPTNeoXForCausalLM(GPTNeoXConfig(num_hidden_layers=2, **sizes))
optimizer = torch.optim.AdamW(model.parameters())
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
if os.path.exists(state):
    accelerator.load_state(state)  # The loader's position too.

for batch in loader:
    with accelerator.accumulate(model):
        loss = model(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        step = loader.state_dict()["row"] // dataset.batch_size
        accelerator.print(f"step {step}: loss {loss.item():.2f}")
        if step % 5 == 0:
            accelerator.save_state(state)
            break
