"""A Flower grid in this process, with a node for each site and each key holder."""

import uuid
from unittest import mock

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import serde
from flwr.server.superlink.linkstate.utils import create_message_error_unavailable_res_message
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from secagg import Identity
from secagg.flower import Secure, SecureFedAvg, secagg_mod

START = {
    "w": np.linspace(-1, 1, 5000, dtype=np.float32),
    "bn.running_var": np.full(3, 900, np.float32),
}
HOLDER = 2**63 + 5  # the first separate key holder's node id, which needs all 64 unsigned bits


def flower_task():
    """Return a context in which messages can be made, as in a ServerApp."""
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
        if trains := context.node_config.get("trains"):
            moved = trains(message.content, k)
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
    """Calls the nodes in turn. Like a SuperNode that fails to, it keeps no `context.state`, unless
    `states` has one for the node."""

    def __init__(self, configs, mods=(secagg_mod,)):
        self.configs, self.mods = configs, dict.fromkeys(configs, mods)
        self.run_id, self.sent, self.lost = 1, [], lambda message: False
        self.replies, self.silent = [], lambda message: False
        self.arriving = iter  # the order in which the server gets the replies
        self.app, self.states, self.run_configs = client_app, {}, {}
        self.tamper = lambda message: None  # it may change a node's own copy of a message

    @property
    def run(self):
        return Run.create_empty(self.run_id)

    def get_node_ids(self):
        return list(self.configs)

    def send_and_receive(self, messages, *, timeout=None):
        for message in (messages := list(messages)):
            message.metadata.__dict__["_message_id"] = uuid.uuid4().hex  # as Flower's grid does
        self.sent += messages
        replies = [self.call(message) for message in messages if not self.silent(message)]
        self.replies += replies
        return list(self.arriving(replies))

    def call(self, message):
        if self.lost(message):
            return create_message_error_unavailable_res_message(message.metadata, "node_unavail")
        node = message.metadata.dst_node_id
        message = serde.message_from_proto(serde.message_to_proto(message))
        self.tamper(message)
        state, run_config = self.states.get(node, RecordDict()), self.run_configs.get(node, {})
        context = Context(self.run_id, node, self.configs[node], state, run_config)
        try:
            reply = self.app(list(self.mods[node]))(message, context)
        except RuntimeError as error:
            return Message(Error(2, str(error)), reply_to=message)
        if reply.has_content():
            reply.content = over_the_wire(reply.content)
        return reply


class Setting:
    """A configured grid, in which site k is node k.

    `holders` is "sites", or the number of separate key holders, whose nodes begin at `HOLDER`.
    """

    first = START

    def __init__(self, folder, sites=3, holders=1):
        names = {k: f"site-{k}" for k in range(1, sites + 1)}
        holding = list(names) if holders == "sites" else range(HOLDER, HOLDER + holders)
        names = {node: f"holder-{node - HOLDER + 1}" for node in holding} | names
        self.identities = {name: Identity.generate() for name in ("aggregator", *names.values())}
        for name, identity in self.identities.items():
            identity.save(folder / f"{name}.key")
        public = {node: self.identities[name].public.hex() for node, name in names.items()}
        self.roster = [public[k] for k in range(1, sites + 1)]
        committee = ",".join(public[node] for node in holding)
        self.configs = {
            node: {"k": node, "secagg-identity": str(folder / f"{name}.key")}
            | ({"secagg-roster": ",".join(self.roster)} if node in holding else {})
            for node, name in names.items()
        }
        self.agree(aggregator=self.identities["aggregator"].public.hex(), key_holders=committee)
        self.grid = Grid(self.configs)
        self.options = {"identity": folder / "aggregator.key", "key_holders": committee}

    def agree(self, **options):
        """Set these options in every node's configuration."""
        for config in self.configs.values():
            config |= {f"secagg-{key.replace('_', '-')}": value for key, value in options.items()}

    def agree_on_degrees(self, *counts):
        """Give the nodes the sites' sample counts, and return those for the strategy."""
        degrees = dict(zip(self.roster, counts, strict=True))
        self.agree(degrees=",".join(f"{site}:{count}" for site, count in degrees.items()))
        return degrees

    def errors(self):
        return {r.metadata.src_node_id: r.error.reason for r in self.grid.replies if r.has_error()}

    def run(self, rounds=1, evaluates=False, **options):
        strategy = SecureFedAvg(**self.options | {"fraction_evaluate": int(evaluates)} | options)
        return strategy.start(self.grid, arrays(self.first), rounds)

    def secure(self, strategy, **options):
        return Secure(strategy, **self.options | options)


class Small(Setting):
    """Its model is too small for statements, which halves the time of a linear round."""

    first = START | {"w": np.linspace(-1, 1, 8, dtype=np.float32)}


def released(result):
    return [metrics["secagg-released"] for metrics in result.train_metrics_clientapp.values()]


def step_of(message):
    return message.content.get("secagg", {}).get("step")


def replies_to(setting, step):
    asked = {m.metadata.message_id for m in setting.grid.sent if step_of(m) == step}
    return [r for r in setting.grid.replies if r.metadata.reply_to_message_id in asked]


def shift(result):
    """Return how far the result has moved the values from their first mean, which is 0."""
    return pytest.approx(result.arrays["w"].numpy().mean(dtype="f8"), abs=2e-5)
