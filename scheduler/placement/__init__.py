"""Which pool a request goes to, and its wait for a replica there."""
