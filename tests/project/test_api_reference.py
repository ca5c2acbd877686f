import make_api
import pytest


def test_the_api_reference_is_that_of_todays_docstrings():
    current = make_api.page() == make_api.PAGE.read_text("utf-8")
    assert current, "run: make api"


def test_a_public_name_needs_a_docstring():
    with pytest.raises(ValueError, match="give it a docstring"):
        make_api.entry("nameless", lambda: None)
