"""A server that hands out a false model, and the honest ones that nodes must go on accepting."""

from dataclasses import replace

import numpy as np
import pytest
from flower_grid import HOLDER, Setting, arrays, released, step_of
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp.strategy import FedAvgM

from secagg import Identity, rules
from secagg.errors import UsageError
from secagg.flower import SecureFedAvg, model_digest, rounds, secagg_mod
from secagg.flower.endorsements import Endorsed
from secagg.flower.lineage import Lineage
from secagg.protocol.messages.release import signed_release
from secagg.roles import AggregatorRole
from secagg.wire.envelope import Message as Signed
from secagg.wire.envelope import Subject

FIRST = {"w": np.float32([[1, 2]]), "b": np.float32([[3, 4]])}
UNENDORSED = "too few of the nodes that this one knows have endorsed it"


class Server:
    """The honest strategy, a step at a time, which a test gives any model and any endorsements."""

    def __init__(self, setting, **options):
        self.setting, self.number, self.called, self.sample = setting, 0, [], [1, 2, 3]
        self.strategy = SecureFedAvg(**setting.options | options)
        self.strategy._construct_messages = lambda record, _, kind: [
            Message(record, node, kind) for node in self.sample
        ]
        self.endorsements = self.strategy._rounds.endorsements
        setting.grid.mods = dict.fromkeys(setting.configs, (secagg_mod, self.noting))

    def noting(self, message, context, call_next):
        self.called.append(context.node_id)
        return call_next(message, context)

    def hand_out(self, model, step="train"):
        self.number, self.called, grid = self.number + 1, [], self.setting.grid
        configure = getattr(self.strategy, f"configure_{step}")
        return grid.send_and_receive(configure(self.number, model, ConfigRecord(), grid))

    def train(self, model):
        replies = self.hand_out(model)
        result, self.metrics = self.strategy.aggregate_train(self.number, replies)
        return result

    def refusals(self, model, step="train"):
        """Return each node's reason, and check that it names the round and has called nothing."""
        reasons = {
            reply.metadata.src_node_id: reply.error.reason
            for reply in self.hand_out(model, step)
            if reply.has_error()
        }
        assert sorted([*self.called, *reasons]) == self.sample
        assert all(f"round {self.number}'s model does not verify" in x for x in reasons.values())
        return reasons

    def claim(self, model, signers, run=1, **changes):
        """State that this model is the last result, with endorsements by these identities."""
        digest = bytes.fromhex(model_digest(model))
        stated = replace(self.endorsements.last.lineage, model=digest)
        aggregator, signed = self.setting.identities["aggregator"].public, {}
        for signer in signers:
            endorsement = replace(stated, **changes).endorsement(signer.public, run)
            signed[signer.public] = endorsement.signed_by(signer, aggregator)
        self.endorsements.last = Endorsed(stated, signed)


def all_say(words, reasons, nodes=(1, 2, 3)):
    return sorted(node for node, reason in reasons.items() if words in reason) == [*nodes]


def nudged(model):
    values = model["w"].numpy()
    values[0, 0] = np.nextafter(values[0, 0], np.float32(9))
    return ArrayRecord({**model, **arrays({"w": values})})


def verified(metrics):
    return [metrics[f"secagg-verified-{what}"] for what in ("sum", "weights", "model")]


def test_a_result_with_one_changed_value_another_order_or_another_shape(tmp_path, caplog):
    server = Server(Setting(tmp_path))
    result = server.train(arrays(FIRST))
    assert (server.metrics["secagg-verified"], verified(server.metrics)) == ([1, 2, 3], [1, 1, 1])
    assert not list(tmp_path.glob("**/reference/*"))
    reordered = ArrayRecord(dict(reversed(list(result.items()))))
    reshaped = arrays({name: array.numpy().T for name, array in result.items()})
    for model, step in (nudged(result), "train"), (reordered, "evaluate"), (reshaped, "evaluate"):
        assert all_say("not the result of the last verified sum", server.refusals(model, step))
    assert sum("round 2's model does not verify" in line for line in caplog.messages) == 3
    assert not server.refusals(result, "evaluate")


def test_an_earlier_model_under_a_later_number(tmp_path):
    server = Server(Setting(tmp_path))
    earlier, its_own = server.train(arrays(FIRST)), server.endorsements.last
    server.train(earlier)
    server.endorsements.last = its_own  # with its true endorsements
    assert all_say("already verified a later", server.refusals(earlier))
    server.endorsements.last = Endorsed(replace(its_own.lineage, number=3), its_own.signed)
    assert all_say(UNENDORSED, server.refusals(earlier, "evaluate"))
    server.endorsements.last = Endorsed(Lineage.of_first(its_own.lineage.first))
    assert all_say("already verified a later", server.refusals(arrays(FIRST), "evaluate"))


def test_a_first_model_that_is_not_the_named_one(tmp_path):
    setting, digest = Setting(tmp_path), model_digest(arrays(FIRST))
    setting.agree(model_digest=f" {digest.upper()} ", server_optimiser=True)
    server, swapped = Server(setting), nudged(arrays(FIRST))
    assert all_say(f"secagg-model-digest, {digest}", server.refusals(swapped))
    server.endorsements.last = Endorsed(Lineage.of_first(bytes.fromhex(digest)))
    assert all_say(f"secagg-model-digest, {digest}", server.refusals(swapped, "evaluate"))
    setting.configs[3]["secagg-model-digest"] = digest[1:]
    assert "have the 64 digits" in server.hand_out(arrays(FIRST), "evaluate")[2].error.reason
    assert server.called == [1, 2]


def test_a_node_that_names_no_first_model_keeps_the_runs(tmp_path, caplog):
    server, digest = Server(Setting(tmp_path, 4)), model_digest(arrays(FIRST))
    assert not server.refusals(arrays(FIRST), "evaluate")
    assert sum(f"with the digest {digest}" in line for line in caplog.messages) == 5
    assert f'secagg-model-digest="{digest}"' in caplog.text
    swapped, server.sample = nudged(arrays(FIRST)), [2, 3, 4]  # node 4 has had only its hello
    server.endorsements.last = Endorsed(Lineage.of_first(bytes.fromhex(model_digest(swapped))))
    assert all_say("first model in this run", server.refusals(swapped), server.sample)


def test_the_digest_is_that_of_the_widened_model():
    assert model_digest(arrays({"w": np.float16([1])})) == model_digest(
        arrays({"w": np.float32([1])})
    )
    with pytest.raises(UsageError, match="pass the ArrayRecord"):
        model_digest(FIRST)


def test_a_false_model_for_nodes_that_were_not_sampled(tmp_path):
    """Node 4 has the roster. Nodes 5 and 6 have none, and rely on the key holder."""
    setting = Setting(tmp_path, 6)
    setting.configs[4]["secagg-roster"] = setting.configs[HOLDER]["secagg-roster"]
    server, known = Server(setting), setting.identities
    result, true = server.train(arrays(FIRST)), server.endorsements.last
    false, sites, server.sample = nudged(result), [known["site-1"], known["site-2"]], [4, 5, 6]
    for signers, changes in [
        ([known["aggregator"], known["site-1"], Identity.generate(), Identity.generate()], {}),
        (sites, {"run": 2}),
        (sites, {"first": bytes(32)}),
        (sites, {"has_gap": True}),
    ]:
        server.claim(false, signers, **changes)
        assert all_say(UNENDORSED, server.refusals(false, "evaluate"), server.sample)
    server.claim(false, sites)
    forged = server.endorsements.last.signed
    forged.update({who: data[:-64] + true.signed[who][-64:] for who, data in forged.items()})
    assert all_say(UNENDORSED, server.refusals(false), server.sample)
    server.endorsements.last = Endorsed(replace(true.lineage, first=bytes(32)))
    server.claim(false, sites)  # as sites would sign that were given another first model
    assert all_say("first model in this run", server.refusals(false, "evaluate"), server.sample)
    server.endorsements.last = true
    assert not server.refusals(result, "evaluate")


def test_a_node_with_a_roster_takes_no_word_of_the_server_or_a_key_holder(tmp_path):
    setting = Setting(tmp_path)
    known = setting.identities
    setting.agree(roster=",".join([*setting.roster, known["aggregator"].public.hex()]))
    server = Server(setting)
    false = nudged(server.train(arrays(FIRST)))
    server.endorsements.last = Endorsed(replace(server.endorsements.last.lineage, number=2))
    server.claim(false, [known["aggregator"], known["holder-1"], known["site-1"]])
    assert all_say(UNENDORSED, server.refusals(false), [2, 3])  # node 1 has signed it itself


def test_a_node_with_a_roster_enters_no_sum_with_a_stranger(tmp_path):
    setting = Setting(tmp_path)
    setting.configs[1]["secagg-roster"] = ",".join(setting.roster[:2])
    server = Server(setting)
    assert "who is not on the roster" in server.hand_out(arrays(FIRST))[0].error.reason
    assert server.called == [2, 3]


def test_a_release_with_one_changed_bit_is_not_endorsed(tmp_path, monkeypatch, caplog):
    def altered(role, honest=AggregatorRole.release):
        head, *parts = (Signed.parse(data, Subject.RELEASE) for data in honest(role))
        body = bytearray(b"".join(part.body for part in parts))
        body[-2000] ^= 1
        return signed_release(role._identity, role._opening.round_id, bytes(head.body), [body])

    monkeypatch.setattr(AggregatorRole, "release", altered)
    server = Server(setting := Setting(tmp_path))
    result = server.train(arrays(FIRST))
    assert all_say("round 1's result does not verify: its sum", setting.errors())
    assert (server.metrics["secagg-verified"], verified(server.metrics)) == ([], [0, 0, 0])
    assert not server.hand_out(result)
    assert "round 2 is skipped: too few nodes have verified" in caplog.text


def test_a_round_cannot_narrow_the_models_dtype(tmp_path, monkeypatch):
    def narrow(configuration, layout, *rest, honest=rounds.scheme_for):
        tensors = (replace(tensor, dtype=np.dtype("f4")) for tensor in layout.values())
        return honest(configuration, layout.with_tensors(tensors), *rest)

    monkeypatch.setattr(rounds, "scheme_for", narrow)
    server = Server(setting := Setting(tmp_path))
    server.train(arrays({"w": np.float64([1, 2])}))
    assert all_say("other names, shapes or dtypes", setting.errors())


def test_nodes_that_miss_the_release_or_whose_reply_is_lost_are_asked_again(tmp_path):
    server = Server(setting := Setting(tmp_path))
    grid = setting.grid
    grid.lost = lambda m: step_of(m) == "verify" and m.metadata.dst_node_id == 1
    grid.arriving = lambda replies: [] if step_of(grid.sent[-1]) == "verify" else replies
    result = server.train(arrays(FIRST))
    assert server.metrics["secagg-verified"] == []
    grid.lost, grid.arriving = lambda _: False, iter
    assert server.endorsements.settle()
    assert len(server.endorsements.last.signed) == 3
    assert not server.refusals(result, "evaluate")


def test_a_later_strategy_goes_on_from_a_result_but_not_from_a_new_model(tmp_path, caplog):
    def start(model):
        strategy = SecureFedAvg(**setting.options, fraction_evaluate=0)
        return strategy.start(setting.grid, model, 1)

    setting, count = Setting(tmp_path), np.array([7])
    for config in setting.configs.values():
        config["trains"] = lambda content, k: {
            "w": content["arrays"]["w"].numpy() + k,
            "n": count + 6 * k,
        }
    result = start(start(arrays({"w": np.float16([1]), "n": count})).arrays)
    assert result.arrays["w"].numpy() == pytest.approx(1 + 2 * 14 / 6, abs=1e-4)
    assert result.arrays["n"].numpy() == 7 + 14
    assert released(start(nudged(arrays(FIRST)))) == [0]
    assert "give each first model a run of its own" in caplog.text


def test_a_server_optimiser_needs_each_nodes_consent(tmp_path, caplog):
    """Node 4 has not consented, so it also refuses what the others verify from such a model."""
    setting, remedy = Setting(tmp_path, 4), "set secagg-server-optimiser=true on every node"
    setting.agree(server_optimiser=True)
    del setting.configs[4]["secagg-server-optimiser"]
    strategy = setting.secure(FedAvgM(server_learning_rate=2.0, fraction_evaluate=0))
    [metrics] = strategy.start(setting.grid, arrays(FIRST), 1).train_metrics_clientapp.values()
    assert (metrics["secagg-verified"], verified(metrics)) == ([1, 2, 3, 4], [1, 1, 0])
    assert remedy in caplog.text
    server = Server(setting)
    server.sample = [1, 2, 3, 4]
    result = server.train(strategy.current_arrays)
    assert all_say(remedy, setting.errors(), [4])
    assert (server.metrics["secagg-verified"], verified(server.metrics)) == ([1, 2, 3], [1, 1, 0])
    assert all_say("an earlier model rests on", server.refusals(result, "evaluate"), [4])


def test_the_metrics_show_a_change_by_a_subclass(tmp_path):
    class Own(SecureFedAvg):
        def aggregate_train(self, *arguments):
            model, metrics = super().aggregate_train(*arguments)
            return nudged(model), metrics

    setting = Setting(tmp_path)
    result = Own(**setting.options, fraction_evaluate=0).start(setting.grid, arrays(FIRST), 1)
    assert verified(result.train_metrics_clientapp[1]) == [1, 1, 0]


def test_a_coordinate_wise_result_is_only_for_nodes_with_such_a_rule(tmp_path):
    setting = Setting(tmp_path, 9)
    setting.agree(rule="coordinate-median(f=1)")
    server = Server(setting, rule=rules.CoordinateMedian(1))
    server.sample = list(range(1, 10))
    result = server.train(arrays(FIRST))
    assert verified(server.metrics) == [0, 0, 0]
    setting.configs[3]["secagg-rule"], server.sample = "mean", [1, 2, 3]
    assert all_say("rests on the server's word", server.refusals(result, "evaluate"), [3])
