import csv

import torch


def settled(network):
    """In evaluation mode, with norms that keep the signal alive and are far from the identity."""
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = None
            torch.nn.init.uniform_(norm.weight, 0.3, 0.6)
            torch.nn.init.normal_(norm.bias, std=0.3)
    with torch.no_grad():
        network.train()(torch.rand(4, 3, 64, 96))
    return network.eval()


def published_layout(shared_data, name):
    with open(shared_data(name), newline="") as stream:
        rows = list(csv.DictReader(stream, delimiter="\t"))
    for row in rows:
        row["shape"] = tuple(int(n) for n in row["shape"].split("x") if n != "scalar")
    return rows
