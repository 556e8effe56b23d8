"""HTTP/1.1 to upstreams and authorization servers."""
