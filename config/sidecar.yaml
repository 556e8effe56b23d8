# yaml-language-server: $schema=schema.json
# What `serve --upstream URL --headers-mode observe` runs. See docs/guides/sidecar.md.
headers: {mode: observe}  # change it to validate once no client is counted as missing or mismatched
upstreams:
  upstream:
    url: ${UPSTREAM_URL:-http://127.0.0.1:8000/mcp}
    forward_headers: [Authorization]
