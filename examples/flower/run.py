"""Run the Flower app in this folder on a real SuperLink and SuperNodes, all on 127.0.0.1.

Each site is one SuperNode, which trains and is also a key holder. `provision` shows what a node
must be configured with. The rest of this script only starts and stops Flower's processes.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from digits_app import task
from flwr.app import ArrayRecord

import secagg
from secagg.flower import model_digest

APP = Path(__file__).resolve().parent
sys.path.insert(0, str(APP.parent))
import datasets  # noqa: E402

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "OMP_NUM_THREADS": "1",
    "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ.get("PATH", ""),
}


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [str(listener.getsockname()[1]) for listener in held]


def as_argument(values):
    """Write a dict as Flower's --node-config and --run-config expect it."""
    return " ".join(f"{key}={json.dumps(value)}" for key, value in values.items())


def provision(folder, options):
    """Make the keys and the data files. Return each node's configuration, and the run's.

    In a real deployment, each party makes its own key and shares only its public identity.
    """
    sites = options.sites
    names = [f"site-{number}" for number in range(1, sites + 1)]
    public = {}
    for name in ("aggregator", *names):
        identity = secagg.Identity.generate()
        identity.save(folder / f"{name}.key")
        public[name] = identity.public.hex()
    everyone = ",".join(public[name] for name in names)
    arrays = dict(zip(("train_x", "train_y", "test_x", "test_y"), datasets.digits(), strict=True))
    first_model = model_digest(ArrayRecord(task.new_model().state_dict()))
    nodes = {}
    for index, name in enumerate(names):
        np.savez(folder / name, **{key: array[index::sites] for key, array in arrays.items()})
        nodes[name] = {
            "secagg-identity": str(folder / f"{name}.key"),
            "secagg-aggregator": public["aggregator"],
            "secagg-key-holders": everyone,
            "secagg-roster": everyone,
            "secagg-model-digest": first_model,
            "secagg-server-optimiser": options.strategy not in ("FedAvg", "FedProx"),
            "secagg-rule": "mean" if options.mean else "geometric-median",
            "data": str(folder / f"{name}.npz"),
            "poison": options.poison and index == 0,
        } | ({"secagg-bits": options.bits} if options.bits else {})
    return nodes, {"identity": str(folder / "aggregator.key"), "key-holders": everyone}


def stop(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run(folder, options, stack):
    def start(name, *command, log=True):
        (home := folder / name).mkdir(exist_ok=True)
        output = stack.enter_context((folder / f"{name}.log").open("w")) if log else None
        environment = os.environ | QUIET | {"FLWR_HOME": str(home)}
        process = subprocess.Popen(
            command, cwd=home, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        stack.callback(stop, process)
        return process

    nodes, config = provision(folder, options)
    port, *node_ports = free_ports(1 + len(nodes))
    local = "--insecure", "--host", "127.0.0.1", "--port"
    link = start(
        "link", "flower-superlink", *local, port, "--disable-runtime-dependency-installation"
    )
    while link.poll() is None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            break
        time.sleep(0.2)
    else:
        raise SystemExit((folder / "link.log").read_text())
    for (name, node), own in zip(nodes.items(), node_ports, strict=True):
        start(
            name,
            "flower-supernode",
            *local,
            own,
            "--superlink",
            f"127.0.0.1:{port}",
            "--node-config",
            as_argument(node),
        )
    (folder / "cli").mkdir()
    connection = '[superlink]\ndefault = "lab"\n[superlink.lab]\ninsecure = true\n'
    connection += f'address = "127.0.0.1:{port}"\n'
    (folder / "cli" / "config.toml").write_text(connection)
    config |= {
        "rounds": options.rounds,
        "sites": options.sites,
        "strategy": options.strategy,
        "robust": not options.mean,
        "bits": options.bits,
        "output": str(folder),
    }
    start(
        "cli", "flwr", "run", APP, "lab", "--stream", "--run-config", as_argument(config), log=False
    ).wait()
    if not (folder / "history.json").exists():
        raise SystemExit("The run failed; its log is above.")
    return json.loads((folder / "history.json").read_text())


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--sites", type=int, default=4)
    parser.add_argument("--strategy", default="FedAvg", help="a Flower strategy, such as FedAdam")
    parser.add_argument(
        "--mean", action="store_true", help="use the mean, not the geometric median"
    )
    parser.add_argument("--bits", type=int, default=0, help="with --mean, the bits for each value")
    parser.add_argument("--poison", action="store_true", help="let the first site attack")
    options = parser.parse_args(arguments)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the processes are stopped
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        history = run(Path(folder), options, stack)
    for number, row in enumerate(history, 1):
        shares = " ".join(f"{share:.2f}" for share in sorted(row["secagg-coefficients"]))
        print(f"round {number}: accuracy {row['accuracy']:.3f}, shares {shares}")


if __name__ == "__main__":
    main()
