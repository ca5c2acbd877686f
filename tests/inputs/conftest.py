import pytest

ROUNDS = {"protocol 1": {}, "protocol 2": {"key_holders": 3}, "plaintext": {"plaintext": True}}


@pytest.fixture(params=ROUNDS.values(), ids=ROUNDS)
def kind_of_round(request):
    """The keywords of `aggregate` for each."""
    return request.param
