"""One of two gloo processes. Takes its plan as JSON, and saves the global batches it gathers."""

import datetime
import itertools
import json
import sys

import torch
import torch.distributed as dist

from preshuffle import Dataset
from preshuffle.torch import build_dataloader


def gathered(share):
    shares = [torch.empty_like(share) for _ in range(dist.get_world_size())]
    dist.all_gather(shares, share)
    return torch.cat(shares).tolist()


def main(rank, *, folder, url, steps, state, options):
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/rendezvous",
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(seconds=100),
    )
    dataset = Dataset(url, cache_dir=f"{folder}/cache", cache_limit=20_000)
    loader = build_dataloader(dataset, num_workers=1 + rank, **options)
    loader.load_state_dict(state)
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    batches = [
        {name: gathered(share) for name, share in batch.items()}
        for batch in itertools.islice(epochs, steps)
    ]
    torch.save((batches, loader.state_dict()), f"{folder}/{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), **json.loads(sys.argv[2]))
