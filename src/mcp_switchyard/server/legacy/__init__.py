"""The adapter for legacy clients: their sessions, their GET streams and the questions put to them."""
