"""What the conformance suite needs of a server, on the official Python SDK, in either era alone.

python -m tests.interop.fixture_server modern|legacy PORT
"""
