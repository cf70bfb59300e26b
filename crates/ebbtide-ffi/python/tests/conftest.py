import ebbtide
import pytest


@pytest.fixture(scope="session", autouse=True)
def installed():
    ebbtide.install(limit="4GiB")
