"""Whatever a release offered is still there. Additions pass; removals, renames and changed defaults fail."""

import pytest

from tests.released import command_line, http_api
from tests.released.facts import read_facts
from tests.released.python_api import python_facts


@pytest.fixture(scope="module")
def clients(model, tmp_path_factory):
    with http_api.servers(model, tmp_path_factory.mktemp("servers")) as clients:
        yield clients


def assert_kept(path, facts):
    if lost := read_facts(path) - facts:
        lines = (f"  {place}: {line}" for place, line in sorted(lost))
        pytest.fail("\n".join([f"Release {path.parent.name} had these, by {path.name}:", *lines]), pytrace=False)


def test_commands_and_flags(release):
    assert_kept(release / "flags.txt", command_line.flag_facts())


def test_defaults_and_what_each_flag_sets(release):
    lines = [line for place, line in read_facts(release / "settings.txt") if place == "accepted"]
    assert_kept(release / "settings.txt", command_line.setting_facts(lines))


def test_python_api(release):
    assert_kept(release / "python.txt", python_facts())


def test_routes_and_who_may_call_them(release, clients):
    assert_kept(release / "routes.txt", http_api.route_facts(clients))


def test_request_fields(release, clients):
    assert_kept(release / "requests.txt", http_api.request_facts(clients))


def test_reply_fields(release, clients):
    assert_kept(release / "replies.txt", http_api.with_untyped(http_api.reply_facts(clients)))


def test_metrics(release, clients):
    assert_kept(release / "metrics.txt", http_api.metric_facts(clients))
