"""Trains a small model with tensor, data and pipeline parallelism, each of degree 2.

Each rank prints the hosts of its tensor group and of its stage, and the last stage its loss.
"""

import socket
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.nn.functional import all_reduce

mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
stage, replica, shard = mesh.get_coordinate()
other_stage = dist.get_global_rank(mesh.get_group("pp"), 1 - stage)

# Each stage is a block whose hidden layer is split over the tensor group.
torch.manual_seed(2 * stage + shard)
weights = [torch.randn(8, 4, requires_grad=True), torch.randn(4, 8, requires_grad=True)]
torch.manual_seed(10 + replica)
batch = torch.randn(16, 8)
for _ in range(3):
    inputs = batch.clone()
    if stage == 1:
        dist.recv(inputs, other_stage)
    inputs.requires_grad_()
    outputs = all_reduce((inputs @ weights[0]).tanh() @ weights[1], group=mesh.get_group("tp"))
    if stage == 0:
        dist.send(outputs.detach(), other_stage)
        gradient = torch.empty_like(outputs)
        dist.recv(gradient, other_stage)
        outputs.backward(gradient)
    else:
        loss = (outputs - batch).square().mean()
        loss.backward()
        dist.send(inputs.grad, other_stage)
    for weight in weights:
        dist.all_reduce(weight.grad, group=mesh.get_group("dp"))
        weight.data -= 0.01 * weight.grad
        weight.grad = None

hosts = [""] * 8
dist.all_gather_object(hosts, socket.gethostname())
groups = [dist.get_process_group_ranks(mesh.get_group("tp")), mesh.mesh[stage].flatten().tolist()]
tensor, own_stage = (",".join(sorted({hosts[rank] for rank in group})) for group in groups)
last = f"{loss.item():.6f}" if stage == 1 else "-"
sys.stdout.write(f"result {dist.get_rank()} {tensor} {own_stage} {last}\n")
dist.destroy_process_group()
