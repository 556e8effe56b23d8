# yaml-language-server: $schema=schema.json
# Calls go to the region that their arguments name, or nowhere. See docs/guides/residency.md.
auth:
  jwt:
    issuer: ${ISSUER:-https://id.example.com}
    audience: ${PUBLIC_URL:-https://mcp.example.com/mcp}
secret: ${GATEWAY_SECRET}

upstreams:
  eu:
    url: ${EU_URL:-https://eu.internal.example.com/mcp}
    identity_headers: {X-User: sub}
  us:
    url: ${US_URL:-https://us.internal.example.com/mcp}
    identity_headers: {X-User: sub}

routes:
  - {id: eu, match: {params: {Region: "eu-*"}}, to: eu}
  - {id: us, match: {params: {Region: "us-*"}}, to: us}
  - {id: nowhere, deny: true}  # any other spelling, and any tool with no Region binding
