"""The HTTP edge: the endpoint, origins, authentication, replies and the legacy-client adapter."""
