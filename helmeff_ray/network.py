"""Which hosts are this machine, and which requests go through a proxy."""

import ipaddress
import os
import socket
import urllib.request
from urllib.parse import urlsplit

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "0.0.0.0", "::1")


def is_loopback(url: str, resolve: bool = False) -> bool:
    """In any spelling, such as 127.1, 0.0.0.0 or app.localhost. With `resolve`, other names are looked up too."""
    host = (urlsplit(url).hostname or "").rstrip(".")
    if host.rpartition(".")[2] == "localhost":
        return True
    try:
        found = socket.getaddrinfo(host, None, flags=0 if resolve else socket.AI_NUMERICHOST)
    except (OSError, UnicodeError):
        return False
    addresses = [ipaddress.ip_address(entry[4][0]) for entry in found]
    unmapped = [getattr(address, "ipv4_mapped", None) or address for address in addresses]
    return any(address.is_loopback or address.is_unspecified for address in unmapped)


def proxy_for(url: str) -> str | None:
    """From HTTPS_PROXY, HTTP_PROXY and NO_PROXY. aiohttp's own look-up would also send what .netrc holds."""
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(parts.netloc) or is_loopback(url, resolve=True):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def no_proxy_variables(*hosts: str) -> dict[str, str]:
    """Environment variables under which other programs' clients reach loopback and these hosts directly."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    # A lone * means every host, but has no such meaning inside a list.
    names = ["*"] if listed.strip() == "*" else [*listed.split(","), *_LOOPBACK_HOSTS, *hosts]
    return dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(dict.fromkeys(filter(None, names))))
