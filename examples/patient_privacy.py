"""Three sites give each patient differential privacy with Opacus, and aggregate with secagg.

A digit stands for a patient's record. The script starts a real federation on 127.0.0.1, so it also
needs the `cli` extra. Each site is a thread here, and would be a program at its own hospital.
"""

import socket
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import datasets
import opacus
import torch
from torch.utils.data import DataLoader, TensorDataset

import secagg

EPSILON, DELTA, ROUNDS = 3.0, 1e-5, 5
SITES = 3
SECAGG = sys.executable, "-m", "secagg.cli"


def new_model():
    model = torch.nn.Linear(784, 10)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    return model


@contextmanager
def federation(folder):
    """Set up a trial in this folder, and serve its aggregator. Yield the federation file's path."""
    torch.save(new_model().state_dict(), first := folder / "first.pt")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--sites={SITES}", f"--rounds={ROUNDS}", f"--port={port}", f"--model={first}"
    subprocess.run([*SECAGG, "init", folder / "trial", *options], check=True, capture_output=True)
    file, key = folder / "trial/federation.toml", folder / "trial/aggregator.key"
    with subprocess.Popen([*SECAGG, "serve", "aggregator", file, "-i", key]) as server:
        try:
            yield file
        finally:
            server.terminate()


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
    with (
        tempfile.TemporaryDirectory() as folder,
        federation(Path(folder)) as file,
        ThreadPoolExecutor(SITES) as pool,
    ):
        keys = [file.with_name(f"site-{number}.key") for number in range(1, SITES + 1)]
        shares = x.chunk(SITES), y.chunk(SITES)
        models, epsilons = zip(*pool.map(run_site, [file] * SITES, keys, *shares), strict=True)
    accuracy = (models[0].eval()(test_x).argmax(1) == test_y).float().mean().item()
    print(f"accuracy {accuracy:.1%}, at epsilon {max(epsilons):.2f} for each patient")
    return models, epsilons, accuracy


if __name__ == "__main__":
    main()
