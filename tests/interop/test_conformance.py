"""The official conformance suite, through the gateway, in each pairing of eras."""

import pytest

from tests.interop.conformance import complaints, fixture_server, listed_scenarios, run_suite
from tests.support.processes import gateway_process, require

# Unscored, and with no verdict. This version of the suite skips the first one's only check, whatever the
# server. The second looks at resumable streams, which are optional, and which the gateway does not offer.
EMPTY = {"tasks-status-notifications", "server-sse-polling"}

TASKS = "The two generations of tasks are not compatible, so none is advertised."
RULED_OUT = {
    ("modern", "legacy"): {
        "input-required-result-basic-elicitation": "It needs a named key, and a server request has none.",
        "input-required-result-multiple-input-requests": "It needs three requests in one round.",
        "input-required-result-ignore-extra-params": "It answers a call that was never begun.",
        "tasks-capability-negotiation": TASKS,
        "tasks-dispatch-and-envelope": TASKS,
        "tasks-lifecycle": TASKS,
        "tasks-mrtr-composition": TASKS,
        "tasks-mrtr-input": TASKS,
        "tasks-request-headers": TASKS,
        "tasks-request-state-removal": TASKS,
        "tasks-required-task-error": TASKS,
        "tasks-wire-fields": TASKS,
    }
}
# A legacy server sends its requests one by one, and cannot say that more will follow.
BY_CHANCE = {"input-required-result-multiple-input-requests"}
# The suite leaves calls waiting for input, and a drain would wait for them.
QUICK_STOP = {"limits": {"drain": "200ms"}}


@pytest.mark.parametrize("upstream", ["modern", "legacy"], ids="{}_upstream".format)
@pytest.mark.parametrize(("client", "scored"), [("modern", 37), ("legacy", 30)], ids=["modern", "legacy"])
def test_every_scenario_passes_unless_the_protocol_rules_it_out(client, scored, upstream, tmp_path):
    require("conformance")
    with (
        fixture_server(upstream) as url,
        gateway_process(
            {"upstreams": {"fixture": {"url": url, "era": upstream}}, **QUICK_STOP}, tmp_path
        ) as gateway,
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
    assert ruled_out.keys() - failed.keys() <= BY_CHANCE, "a scenario that was ruled out now passes"
    assert "Traceback" not in gateway.log_path.read_text(encoding="utf-8")
