"""A Flower grid in this process, with a node for each party of a trial federation."""

import copy
from unittest import mock

import numpy as np
from flwr.app import (
    Array,
    ArrayRecord,
    Context,
    Error,
    Message,
    MetricRecord,
    RecordDict,
)
from flwr.clientapp import ClientApp
from flwr.common import serde
from flwr.supercore.task_identity import TaskIdentity
from trial import Trial

from secagg.flower import SecureFedAvg, secagg_mod

START = {
    "w": np.linspace(-1, 1, 5000, dtype=np.float32),
    "bn.running_var": np.full(3, 900, np.float32),
}


HOLDER = 2**63 + 5  # node ids are unsigned


def flower_task():
    """A context in which messages can be made, as in a ServerApp."""
    return mock.patch.multiple(TaskIdentity, _task_id=1, _run_id=1, _node_id=1)


def arrays(values):
    return ArrayRecord({name: Array(np.asarray(value)) for name, value in values.items()})


def client_app(mods):
    """Node k moves every value by k/100, and has 10·k samples."""
    app = ClientApp(mods=mods)

    @app.train()
    def train(message, context):
        k, fault = context.node_config["k"], context.node_config.get("fault")
        if fault == "raises":
            raise RuntimeError("out of memory")
        step = np.float32({"poisons": 3, "nan": np.nan}.get(fault, k / 100))
        moved = {name: array.numpy() + step for name, array in message.content["arrays"].items()}
        metrics = MetricRecord({"num-examples": 10 * k, "loss": float(k)})
        return Message(RecordDict({"arrays": arrays(moved), "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        score = float(message.content["arrays"]["w"].numpy().mean())
        content = RecordDict(
            {"metrics": MetricRecord({"num-examples": context.node_config["k"], "score": score})}
        )
        if context.node_config.get("fault") == "poisons":
            content["metrics"] = MetricRecord({"num-examples": 1, "score": [1e9]})
        if context.node_config.get("fault") == "leaks":
            content["arrays"] = message.content["arrays"]
        return Message(content, reply_to=message)

    return app


def over_the_wire(content):
    return serde.recorddict_from_proto(serde.recorddict_to_proto(content))


class Grid:
    """As on a SuperNode, nothing but `context.state` lasts from one message to the next."""

    def __init__(self, configs, mods=(secagg_mod,)):
        self.configs, self.mods = configs, dict.fromkeys(configs, mods)
        self.states = {node: RecordDict() for node in configs}
        self.replies, self.silent = [], lambda message: False
        self.arriving = iter  # the order in which the server gets the replies

    def get_node_ids(self):
        return list(self.configs)

    def send_and_receive(self, messages, *, timeout=None):
        replies = [self.call(message) for message in messages if not self.silent(message)]
        self.replies += replies
        return list(self.arriving(replies))

    def call(self, message):
        node, message = message.metadata.dst_node_id, copy.copy(message)
        message.content = over_the_wire(message.content)
        context = Context(1, node, self.configs[node], over_the_wire(self.states[node]), {})
        try:
            reply = client_app(list(self.mods[node]))(message, context)
        except RuntimeError as error:
            return Message(Error(2, str(error)), reply_to=message)
        self.states[node] = context.state
        if reply.has_content():
            reply.content = over_the_wire(reply.content)
        return reply


class Setting:
    def __init__(self, folder, sites=3, start=()):
        ports = None if start else (8470, 8471)  # which nothing then listens on or calls
        self.trial = trial = Trial(folder, START, sites, start=start, ports=ports)
        public = {name: identity.public.hex() for name, identity in trial.identities.items()}
        names = {HOLDER: "key-holder"} | dict(enumerate(trial.sites, 1))
        configs = {
            node: {
                "k": node,
                "secagg-identity": str(folder / f"{name}.key"),
                "secagg-key-holder": public["key-holder"],
            }
            for node, name in names.items()
        }
        roster = ",".join(public[name] for name in trial.sites)
        configs[HOLDER] |= {"secagg-aggregator": public["aggregator"], "secagg-roster": roster}
        self.grid, self.configs = Grid(configs), configs
        self.options = {"identity": folder / "aggregator.key"}
        self.where = {"key_holder": public["key-holder"]}

    def run(self, rounds=1, **options):
        strategy = SecureFedAvg(**self.options, **self.where, **options)
        return strategy.start(self.grid, arrays(START), rounds)
