"""A driver that uses only `secagg.roles` gets a result, encrypted metrics and an attestation."""

import numpy as np
import pytest

from secagg import Identity, Weights, roles, rules
from secagg.errors import UsageError


class Driver:
    """Four sites, which are also the key holders."""

    def __init__(self, **options):
        server, *sites = (Identity.generate() for _ in range(5))
        self.roster = roster = [site.public for site in sites]
        committee = roles.Committee.of(roster)
        configuration = roles.Configuration.for_committee(committee, roster, **options)
        scheme = roles.scheme_for(configuration, Weights(np.zeros(300)).layout, len(roster), None)
        self.aggregator = roles.AggregatorRole(server, configuration, scheme, committee, roster)
        own = roles.HolderConfiguration(
            aggregator=server.public, roster=roster, committee=committee
        )
        self.holders = {
            site.public: roles.KeyHolderRole.accept(
                site, self.aggregator.proposal, own, roles.SumMemory(None)
            )
            for site in sites
        }
        self.aggregator.open(holder.offer for holder in self.holders.values())
        self.announcement = roles.Announcement.verified(self.aggregator.announcement, server.public)
        self.clients = [
            roles.ClientRole(site, self.announcement, configuration, committee) for site in sites
        ]

    def send(self, values, degrees=(None,) * 4):
        """Each value fills a client's update. A client whose value is None stays away."""
        aggregator, everyone = self.aggregator, zip(self.clients, values, degrees, strict=True)
        sent = [(c, np.full(300, value), n) for c, value, n in everyone if value is not None]
        for client, update, degree in sent:
            for segment in client.statement(update, degree):
                aggregator.receive(segment)
        for requests in self.exchanges():
            self.ranging = requests  # the last of them, which is for the sum of the statements
        for client, update, degree in sent:
            for segment in client.upload(update, degree, ranges=aggregator.ranges)[1]:
                aggregator.receive(segment)

    def exchanges(self):
        """Close what is open, and yield each request by key holder, before it is answered."""
        aggregator = self.aggregator
        aggregator.close()
        while aggregator.phase not in ("open", "released"):
            yield (requests := {h: list(aggregator.request(h)) for h in aggregator.panel})
            aggregator.accept({h: self.holders[h].answer(each) for h, each in requests.items()})

    def attestations(self, requests):
        return {h: self.holders[h].attest(request) for h, request in requests.items()}


def test_the_result_and_the_metrics_are_numpys(rng):
    driver, degrees = Driver(max_degree=1000), [600, 100, 250, 70]
    values, table = rng.normal(size=4).tolist(), rng.uniform(0.1, 2, (4, 2))
    collector, messages = driver.aggregator.metrics_collector(), []
    driver.send(values, degrees)
    for index, (loss, accuracy) in enumerate(table):
        metrics = {"loss": loss, "accuracy": accuracy}
        messages.append(driver.clients[index].metrics_message(metrics, degrees[index]))
        assert collector.check(messages[-1], driver.roster[index]) == index
    result = driver.aggregator.finish({h: holder.answer for h, holder in driver.holders.items()})
    verified = roles.verified_result(driver.announcement, driver.aggregator.release(), None, None)
    assert verified == result.weights
    assert abs(verified[0][0] - np.average(values, weights=degrees)) <= result.error_bound
    exchange = collector.exchange(messages[::-1], driver.roster)
    means = exchange.means(
        {h: list(driver.holders[h].answer_metrics(exchange.request(h))) for h in exchange.panel}
    )
    # The blur moves a mean by up to 2⁻¹¹ of its size, and its third digit by up to 5e-3.
    expected = np.average(table, axis=0, weights=degrees)
    np.testing.assert_allclose([means.values["loss"], means.values["accuracy"]], expected, 6e-3)
    assert (means.clients, means.degrees) == ({"loss": 4, "accuracy": 4}, dict(enumerate(degrees)))


@pytest.mark.parametrize(
    ("options", "values"),
    [({}, [1.0, None, 2.0, 3.0]), ({"rule": rules.NormBound(99)}, [1.0, 50.0, 2.0, 3.0])],
    ids=["absent", "outvoted"],
)
def test_the_panel_attests_the_clients_that_are_in_the_sum(options, values):
    driver = Driver(**options)
    driver.send(values)
    *_, requests = driver.exchanges()
    aggregator, attestations = driver.aggregator, driver.attestations(requests)
    cohort = aggregator.attested(attestations)
    assert (cohort.digits, aggregator.result.selected) == ("1011", [0, 2, 3])
    assert cohort.signers(aggregator.proposal) == set(requests) == set(driver.roster[:3])
    assert cohort.signers(Driver().aggregator.proposal) == set()
    assert roles.AttestedCohort("1111", cohort.signatures).signers(aggregator.proposal) == set()
    first, second, third = driver.roster[:3]
    tampered = {first: attestations[first][:-4] + b"1111", second: attestations[third]}
    assert set(aggregator.attested(attestations | tampered).signatures) == {third}


def test_a_key_holder_attests_only_the_sum_that_it_has_answered():
    driver = Driver()
    driver.send([1.0, 1.0, 1.0, None])
    assert set(driver.attestations(driver.ranging).values()) == {None}  # a sum of statements
    seen = []
    for requests in driver.exchanges():
        seen.append(requests)
        assert set(driver.attestations(requests).values()) == {None}
    shares, total = seen
    assert None not in driver.attestations(total).values()
    assert set(driver.attestations(shares).values()) == {None}
    first, *_, outside = driver.holders.values()
    assert outside.attest(request := total[driver.roster[0]]) is None
    first.abort()
    assert first.attest(request) is None


@pytest.mark.parametrize(
    ("metrics", "degree", "words"),
    [
        ({}, 1, "no metrics"),
        ({"loss": np.nan}, 1, "'loss'"),
        ({"good": 1.0, "loss": "0.123"}, 1, "'loss'"),
        ({"loss": np.full(2, 0.123)}, 1, "'loss'"),
        ({"a\nb": 0.123}, 1, "name"),
        (dict.fromkeys(map(str, range(33)), 0.123), 1, "32"),
        (0.123, 1, "pass a dict"),
        ({"loss": 0.123}, 0, "degree must be"),
        ({"loss": 0.123}, 2**40 + 1, "degree must be"),
    ],
)
def test_a_client_refuses_unusable_metrics_and_does_not_quote_them(metrics, degree, words):
    with pytest.raises(UsageError, match=words) as caught:
        Driver().clients[0].metrics_message(metrics, degree)
    assert "123" not in str(caught.value)


def test_a_scheme_needs_a_roster_of_its_own_size():
    holder, *roster = (Identity.generate().public for _ in range(4))
    committee = roles.Committee.of([holder])
    configuration = roles.Configuration.for_committee(committee, roster, min_clients=2)
    scheme = roles.scheme_for(configuration, Weights([0.0]).layout, 2, None)
    with pytest.raises(UsageError, match="has 3 members, and the round 2"):
        roles.AggregatorRole(Identity.generate(), configuration, scheme, committee, roster)
