"""The admin listener: metrics, health and status. It shows no secret and changes nothing."""

from mcp_switchyard.admin.routes import make_admin_app

__all__ = ["make_admin_app"]
