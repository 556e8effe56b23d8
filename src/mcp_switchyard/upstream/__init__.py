"""Reaching upstreams: transports, the legacy adapter, replicas, health, retries and credentials."""
