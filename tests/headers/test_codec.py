import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_switchyard import headers

VECTORS = json.loads(Path(__file__).with_name("vectors.json").read_bytes())
SAFE = 2**53 - 1
values = st.text() | st.booleans() | st.integers(-SAFE, SAFE) | st.floats(-SAFE, SAFE)


@pytest.mark.parametrize("vector", VECTORS["encode"], ids=ascii)
def test_encode(vector):
    assert headers.encode(vector["value"]) == vector["header"]


@pytest.mark.parametrize("vector", VECTORS["decode"], ids=ascii)
def test_decode(vector):
    assert headers.decode(vector["header"]) == vector["value"]


@pytest.mark.parametrize("vector", VECTORS["compare"], ids=ascii)
def test_compare(vector):
    assert headers.compare(vector["header"], vector["value"]) is vector["match"]


@pytest.mark.parametrize("vector", VECTORS["scan"], ids=lambda vector: vector["note"])
def test_scan(vector):
    if vector["declarations"] is None:
        with pytest.raises(headers.InvalidAnnotation):
            headers.scan(vector["schema"])
    else:
        found = [
            {"path": list(each.path), "header": each.name, "type": each.type}
            for each in headers.scan(vector["schema"])
        ]
        assert found == vector["declarations"]


def test_the_lenient_scan_differs_only_on_number_nullable_and_untyped_properties():
    def accepts(schema):
        try:
            return bool(headers.scan(schema, lenient=True))
        except headers.InvalidAnnotation:
            return False

    refused = [vector for vector in VECTORS["scan"] if vector["declarations"] is None]
    accepted = {vector["note"] for vector in refused if accepts(vector["schema"])}
    assert {
        "number type",
        "type array with null",
        "pydantic Optional: anyOf beside the annotation",
    } <= accepted
    assert not any(word in note for note in accepted for word in ("object", "under", "name", "root"))


def test_build_leaves_out_what_has_no_header_form():
    bindings = [headers.Binding(tuple(path), path.upper(), "string") for path in ("a", "bc", "d", "e", "f")]
    arguments = {"a": "é", "b": {"c": False}, "d": None, "e": [1]}
    assert headers.build(bindings, arguments) == {"Mcp-Param-A": "=?base64?w6k=?=", "Mcp-Param-BC": "false"}


@given(values)
def test_any_value_survives_a_header(value):
    encoded = headers.encode(value)
    assert encoded.isascii() and encoded.isprintable() and encoded == encoded.strip() != ""
    assert headers.decode(encoded) == headers.to_text(value)
    assert headers.compare(encoded, value)


@given(st.text(), st.text())
def test_a_header_stands_for_one_string_only(one, other):
    assert headers.compare(headers.encode(one), other) is (one == other)
