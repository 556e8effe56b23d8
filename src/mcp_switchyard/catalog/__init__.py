"""What the upstreams offer: cached lists, who owns each name, the changelog and the lock."""
