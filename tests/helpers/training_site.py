"""A site's whole program. Site 4 poisons, and site 5 dies in the middle of its second upload."""

import os
import signal
import sys

import torch

import secagg


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(400, 400), torch.nn.BatchNorm1d(400))


def train(model, number):
    x = torch.randn(32, 400, generator=torch.Generator().manual_seed(number))
    model.zero_grad()
    (model(x) - x).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    if number == 4:
        model[0].weight.data *= -5


def die(sent, total):
    assert sent < total
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    number, model = int(sys.argv[1]), new_model()
    with secagg.connect("federation.toml", identity=f"site-{number}.key") as site:
        for round in site.rounds(model):
            train(model, number)
            dying = number == 5 and round.number == 2 and "restarted" not in sys.argv
            round.submit(model, degree=32, progress=die if dying else None)
    torch.save(model.state_dict(), f"final-{number}.pt")
