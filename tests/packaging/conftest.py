import shutil

import pytest

pytest.register_assert_rewrite("tests.packaging.installs")

from otel_prefilltap._demo.simulator import simulated_server  # noqa: E402
from tests.packaging.installs import RECIPES, ROOT, Install, uv  # noqa: E402


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from the sdist, so that what the sdist lacks is missed too."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--out-dir", folder, ROOT)
    [built] = folder.glob("*.whl")
    return built


@pytest.fixture(scope="session", params=RECIPES, ids=str)
def install(request, wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    yield Install(request.param, wheel, folder)
    shutil.rmtree(folder / "venv")


@pytest.fixture(scope="session")
def base_url():
    with simulated_server() as url:
        yield url


def pytest_collection_modifyitems(items):
    """`@pytest.mark.recipe(extra="cli")` keeps a test to the recipes that match."""

    def applies(item):
        mark = item.get_closest_marker("recipe")
        return not mark or mark.kwargs.items() <= vars(item.callspec.params["install"]).items()

    items[:] = filter(applies, items)


def pytest_configure(config):
    config.addinivalue_line("markers", "recipe(**fields): only for the recipes with these fields")
