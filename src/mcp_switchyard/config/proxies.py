"""The forward proxy that the environment names for a URL."""

from urllib.request import getproxies, proxy_bypass

from yarl import URL

from mcp_switchyard.config.addresses import is_http_url, is_loopback


def proxy_for(url: URL) -> URL | None:
    """Raises `ValueError`, without quoting the variable, which may hold a password."""
    if url.scheme == "http" and is_loopback(url.host or ""):
        return None  # a sidecar's plain traffic, tokens and all, must not leave the machine
    named = getproxies().get(url.scheme)
    if not named or proxy_bypass(f"{url.raw_host}:{url.port}"):
        return None
    named = named if "://" in named else f"http://{named}"
    if not is_http_url(named) or URL(named).scheme != "http" or URL(named).path != "/":
        raise ValueError(f"{url.scheme.upper()}_PROXY must be http://HOST:PORT, with any password escaped.")
    return URL(named)
