upstreams:
  sql-eu: {url: http://sql-eu:8000/mcp}
  sql-us: {url: http://sql-us:8000/mcp}
  toolkit: {url: http://toolkit:8000/mcp}

routes:
  - {id: eu, match: {name: execute_sql, params: {Region: "eu-*"}}, to: sql-eu}
  - {id: us, match: {name: execute_sql, params: {Region: "us-*"}}, to: sql-us}
