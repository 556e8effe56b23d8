# yaml-language-server: $schema=schema.json
# Two versions of one server. Edit the weights while it runs. See docs/guides/canary.md.
upstreams:
  stable: {url: "${STABLE_URL:-http://127.0.0.1:8001/mcp}"}
  canary: {url: "${CANARY_URL:-http://127.0.0.1:8002/mcp}"}

routes:
  - {id: split, to: {stable: 95, canary: 5}}
