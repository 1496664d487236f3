"""The pytest plugin that comes with the `regtest` command."""
