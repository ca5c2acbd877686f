import pytest

ROUNDS = {"encrypted": {}, "plaintext": {"plaintext": True}}


@pytest.fixture(params=ROUNDS.values(), ids=ROUNDS)
def kind_of_round(request):
    """The keywords of `aggregate` for a round with encryption, and for one without."""
    return request.param
