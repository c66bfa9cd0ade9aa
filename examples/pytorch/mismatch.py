"""Rank 2 has transposed its tensor. Run it with `torchrun --nproc-per-node 3`."""

import torch
import torch.distributed as dist

dist.init_process_group("rankwise")
gradients = torch.ones(2, 3)
if dist.get_rank() == 2:
    dist.all_reduce(gradients.t())
else:
    dist.all_reduce(gradients)
