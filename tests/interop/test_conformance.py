"""The official conformance suite, through the gateway, in each pairing of eras."""

import pytest

from tests.interop.conformance import complaints, fixture_server, listed_scenarios, run_suite
from tests.support.processes import gateway_process, require

# This version of the suite skips its only check, whatever the server.
EMPTY = {"tasks-status-notifications"}

RULED_OUT = {}


@pytest.mark.parametrize("upstream", ["modern", "legacy"], ids="{}_upstream".format)
@pytest.mark.parametrize(("client", "scored"), [("modern", 37), ("legacy", 30)], ids=["modern", "legacy"])
def test_every_scenario_passes_unless_the_protocol_rules_it_out(client, scored, upstream, tmp_path):
    require("conformance")
    with (
        fixture_server(upstream) as url,
        gateway_process({"upstreams": {"fixture": {"url": url, "era": upstream}}}, tmp_path) as gateway,
    ):
        results = run_suite(gateway.url, client)

    required, unscored = listed_scenarios(client)
    assert len(required) == scored
    assert results.keys() == required | unscored
    failed = {
        name: found for name, checks in results.items() if name not in EMPTY and (found := complaints(checks))
    }
    ruled_out = RULED_OUT.get((client, upstream), {})
    assert {name: found for name, found in failed.items() if name not in ruled_out} == {}
    assert failed.keys() == ruled_out.keys(), "a scenario that was ruled out now passes"
    assert "Traceback" not in gateway.log_path.read_text(encoding="utf-8")
