import numpy as np
import torch


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(784, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))


def load(path, part):
    with np.load(path) as data:
        return torch.from_numpy(data[f"{part}_x"]), torch.from_numpy(data[f"{part}_y"])


def train(model, x, y):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, labels in zip(x.split(32), y.split(32), strict=True):
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimiser.step()
    return loss.item()
