"""with_lightning.py NODES DEVICES: gathers every process's rank."""

import sys

import torch
from lightning.fabric import Fabric

job = Fabric(accelerator="cpu", strategy="ddp", num_nodes=int(sys.argv[1]), devices=int(sys.argv[2]))
job.launch()
ranks = job.all_gather(torch.tensor(job.global_rank)).tolist()
sys.stdout.write(f"result {job.global_rank} of {job.world_size}: {ranks}\n")
