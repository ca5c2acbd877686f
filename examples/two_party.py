"""Two parties that share a key train one network on digits, and hide it from their aggregator.

This uses `Cipher` and no rounds, which suits parties that trust each other. The aggregator has
only the public key, so it averages the encrypted models and cannot read even the result.

The parties and the aggregator are three processes. The first party makes the key, and sends it to
the second through the aggregator, sealed under a passphrase that only the parties know.
"""

import argparse
import multiprocessing
import secrets
import time

import datasets
import torch

import secagg
import secagg.torch

SHARES = (slice(0, 2500), slice(2500, 4000))


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(784, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))


def train_one_epoch(model, x, y):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, labels in zip(x.split(32), y.split(32), strict=True):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()


def accuracy(model, x, y):
    return 100 * (model(x).argmax(1) == y).float().mean().item()


def weighted_mean(payloads):
    """Return the mean by sample count. This works on plaintext and on encrypted weights alike."""
    total = sum(payload.get_degree() for payload in payloads)
    return sum(payload.weights * payload.get_degree() for payload in payloads) / total


def send(pipe, payload):
    segments = payload.to_segments()
    for segment in [*segments, b""]:
        pipe.send_bytes(segment)
    return sum(map(len, segments))


def receive(pipe, cipher):
    """Read one payload. Passing `cipher` refuses anything that is not encrypted under its key."""
    return secagg.Payload.from_segments(iter(pipe.recv_bytes, b""), cipher=cipher)


def aggregator(pipes, rounds):
    public = secagg.Cipher.from_bytes(pipes[0].recv_bytes())
    pipes[1].send_bytes(pipes[0].recv_bytes())  # the sealed key, which it cannot open
    for _ in range(rounds):
        mean = weighted_mean([receive(pipe, public) for pipe in pipes])
        for pipe in pipes:
            send(pipe, mean.for_remote())


def party(pipe, makes_key, passphrase, arrays, rounds, report):
    torch.set_num_threads(1)
    x, y, test_x, test_y = map(torch.from_numpy, arrays)
    if makes_key:
        cipher = secagg.Cipher.generate()
        pipe.send_bytes(cipher.public().to_bytes())
        pipe.send_bytes(cipher.to_bytes(passphrase))
    else:
        cipher = secagg.Cipher.from_bytes(pipe.recv_bytes(), passphrase)
    model, start = new_model(), time.perf_counter()
    for _ in range(rounds):
        train_one_epoch(model, x, y)
        update = secagg.torch.get_weights(model).encrypted(cipher)
        sent = send(pipe, update.for_remote().with_degree(len(x)))
        secagg.torch.set_weights(model, receive(pipe, cipher).weights.decrypted(cipher))
    report.put((accuracy(model, test_x, test_y), sent, time.perf_counter() - start))


def encrypted_run(arrays, rounds):
    x, y, *test = arrays
    context, passphrase = multiprocessing.get_context("spawn"), secrets.token_urlsafe()
    report, links = context.SimpleQueue(), [context.Pipe() for _ in SHARES]
    jobs = [(aggregator, ([end for end, _ in links], rounds))]
    for number, ((_, end), share) in enumerate(zip(links, SHARES, strict=True)):
        own = x[share], y[share], *test
        jobs.append((party, (end, number == 0, passphrase, own, rounds, report)))
    processes = [context.Process(target=job, args=arguments) for job, arguments in jobs]
    for process in processes:
        process.start()
    for end in sum(links, ()):
        end.close()  # so that a process that dies is noticed by its peers
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise SystemExit("a process failed; its error is above")
    return report.get()


def plaintext_run(arrays, rounds):
    x, y, test_x, test_y = map(torch.from_numpy, arrays)
    models = [new_model() for _ in SHARES]
    for _ in range(rounds):
        payloads = []
        for model, share in zip(models, SHARES, strict=True):
            train_one_epoch(model, x[share], y[share])
            payloads.append(secagg.torch.get_weights(model).for_remote().with_degree(len(x[share])))
        for model in models:
            secagg.torch.set_weights(model, weighted_mean(payloads))
    return accuracy(models[0], test_x, test_y), len(payloads[0].to_bytes())


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    rounds = parser.parse_args(arguments).rounds
    if rounds < 1:
        parser.error("--rounds must be 1 or more")
    torch.set_num_threads(1)
    arrays = datasets.digits()
    encrypted = encrypted_run(arrays, rounds)
    start = time.perf_counter()
    plaintext = *plaintext_run(arrays, rounds), time.perf_counter() - start
    print(
        f"Two parties with one shared key and no round protocol, {rounds} rounds\n"
        f"{'':10}{'accuracy':>10}{'bytes an upload':>18}{'seconds':>10}"
    )
    for name, (score, sent, seconds) in ("encrypted", encrypted), ("plaintext", plaintext):
        print(f"{name:10}{score:9.1f}%{sent:18,}{seconds:10.1f}")
    return encrypted[0], plaintext[0]


if __name__ == "__main__":
    main()
