"""Three sites give each patient differential privacy with Opacus, and aggregate with secagg.

A digit stands for a patient's record. The script starts a real federation on 127.0.0.1, so it also
needs the `cli` extra. Each site is a thread here, and would be a program at its own hospital.
"""

import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import opacus
import torch
from pooled_statistics import SITES, federation
from torch.utils.data import DataLoader, TensorDataset

import secagg
from secagg.torch import get_weights

EPSILON, DELTA, ROUNDS = 3.0, 1e-5, 5


def new_model():
    model = torch.nn.Linear(784, 10)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    return model


def run_site(file, key, x, y):
    """Train at one site. Return the last model, and the ε that the site has spent on it."""
    model, engine = new_model(), opacus.PrivacyEngine(accountant="rdp")
    model, optimiser, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.5),
        data_loader=DataLoader(TensorDataset(x, y), batch_size=128),
        target_epsilon=EPSILON,
        target_delta=DELTA,
        epochs=ROUNDS,
        max_grad_norm=1.0,
    )
    with secagg.connect(file, identity=key) as site:
        for spent, round in enumerate(site.rounds(model)):  # this takes Opacus's wrapper as it is
            if spent == ROUNDS:  # a round that fails has spent its share of ε too
                raise SystemExit("this site's privacy budget is spent")
            for inputs, labels in loader:
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                optimiser.step()
            # The true sample count and any metric would have no noise, so the site sends neither.
            round.submit(model, degree=1)
    return model, engine.get_epsilon(DELTA)


def main():
    # Opacus warns of its own hooks and of its search for a noise level, which are harmless. It also
    # warns that `secure_mode` is off. That needs torchcsprng, and a real site should turn it on.
    warnings.filterwarnings("ignore", "Full backward hook|Optimal order|Secure RNG")
    x, y, test_x, test_y = map(torch.from_numpy, datasets.digits())
    first, count = get_weights(new_model()), len(SITES)
    with tempfile.TemporaryDirectory() as name:
        keys = [Path(name, f"{site}.key") for site in SITES]
        for key in keys:
            secagg.Identity.generate().save(key)
        with (
            federation(Path(name), "training", "mean", ROUNDS, first) as file,
            ThreadPoolExecutor(count) as pool,
        ):
            shares = x.chunk(count), y.chunk(count)
            models, epsilons = zip(*pool.map(run_site, [file] * count, keys, *shares), strict=True)
    accuracy = (models[0].eval()(test_x).argmax(1) == test_y).float().mean().item()
    print(f"accuracy {accuracy:.1%}, at epsilon {max(epsilons):.2f} for each patient")
    return models, epsilons, accuracy


if __name__ == "__main__":
    main()
