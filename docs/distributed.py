"""Data-parallel training: torchrun --standalone --nproc-per-node=2 docs/distributed.py weights.pt"""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rotsym_ext as rs

torch.manual_seed(0)
images, labels = torch.rand(64, 1, 32, 32), torch.randint(3, (64,))
model = torch.nn.Sequential(rs.nn.RotateConvMax(1, [8, 8], [3, 3], heads=6), torch.nn.Linear(6, 3))
# The optimiser comes first: it imports parts of torch that would keep an existing process group alive to the end.
optimiser = torch.optim.SGD(model.parameters(), lr=0.05)

dist.init_process_group("gloo")
share = slice(dist.get_rank(), None, dist.get_world_size())
replica = DistributedDataParallel(model)
for _ in range(5):
    optimiser.zero_grad()
    torch.nn.functional.cross_entropy(replica(images[share]), labels[share]).backward()
    optimiser.step()

if dist.get_rank() == 0:
    torch.save(model.state_dict(), sys.argv[1])
# Let gloo's threads finish and stop. One that still holds a tensor when Python exits aborts the process.
dist.barrier()
del replica
dist.destroy_process_group()
