# yaml-language-server: $schema=schema.json
# One endpoint for a team's servers. See docs/guides/team.md.
auth:
  api_keys: {ada: "${ADA_KEY}", ci: "${CI_KEY}"}
secret: ${GATEWAY_SECRET}

upstreams:
  tickets:
    url: ${TICKETS_URL:-http://127.0.0.1:8001/mcp}
    headers: {Authorization: "Bearer ${TICKETS_TOKEN}"}
  wiki:
    url: ${WIKI_URL:-http://127.0.0.1:8002/mcp}
    rename: {search: wiki_search}  # tickets has a `search` too
  memory:
    command: ${MEMORY_COMMAND:-mcp-server-memory}
    prefix: memory_
    sessions: shared

routes:
  - {match: {name: "*delete_*", caller: {name: ada}}, allow: true}
  - {match: {name: "*delete_*"}, deny: true}

rate_limits:
  - {limit: 600/minute, per: caller}
