"""The `Mcp-*` request headers of SEP-2243: the value codec, the schema scan, building and comparing."""

from mcp_switchyard.headers.bindings import PARAM_PREFIX, Binding, InvalidAnnotation, scan
from mcp_switchyard.headers.values import build, compare, decode, encode, to_text

__all__ = [
    "PARAM_PREFIX",
    "Binding",
    "InvalidAnnotation",
    "build",
    "compare",
    "decode",
    "encode",
    "scan",
    "to_text",
]
