import pytest
from flower_grid import flower_task


@pytest.fixture(autouse=True)
def _task():
    with flower_task():
        yield
