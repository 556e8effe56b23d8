"""The adapter for legacy upstreams: their sessions, their transports and their questions."""
