"""Takes one training step on out/, with a tiny GPT-NeoX."""

import torch
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

from preshuffle.torch import build_dataloader

sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
model = GPTNeoXForCausalLM(GPTNeoXConfig(num_hidden_layers=2, **sizes))
optimizer = torch.optim.AdamW(model.parameters())

loader = build_dataloader("out/")
loss = model(**next(iter(loader))).loss
loss.backward()
optimizer.step()
print(f"loss {loss.item():.1f}; the next batch starts at row {loader.state_dict()['row']}")
