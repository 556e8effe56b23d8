# yaml-language-server: $schema=schema.json
# What `import` makes of a desktop client's file. See docs/guides/laptop.md.
# Set GITHUB_TOKEN to the token of github, without the word Bearer.
upstreams:
  files:
    command:
    - npx
    - -y
    - '@modelcontextprotocol/server-filesystem'
    - ${HOME}/projects
    prefix: files_
    sessions: shared
  memory:
    command:
    - npx
    - -y
    - '@modelcontextprotocol/server-memory'
    prefix: memory_
    sessions: shared
  github:
    url: https://mcp.example.com/mcp
    headers:
      Authorization: Bearer ${GITHUB_TOKEN}
    prefix: github_
    sessions: shared
