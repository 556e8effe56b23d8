"""Typed settings, and loading them from YAML."""

from mcp_switchyard.config.files import ConfigError
from mcp_switchyard.config.loader import Config, from_mapping, load
from mcp_switchyard.config.settings import Settings

__all__ = ["Config", "ConfigError", "Settings", "from_mapping", "load"]
