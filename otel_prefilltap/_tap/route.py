"""What earlier calls have shown of the way to one server."""

from collections.abc import Iterable
from ipaddress import ip_address
from typing import Any

from .._types import Header

_LOAD_BALANCER_PORTS = (80, 443)  # engines listen on neither by default
_PROXY_HEADERS = frozenset((b"via", b"x-envoy-upstream-service-time", b"x-litellm-call-id", b"x-cache"))
_PROXY_SERVERS = (b"nginx", b"openresty", b"envoy", b"istio", b"kong", b"caddy", b"awselb", b"cloudflare")


class Route:
    def __init__(self, host: str, port: int) -> None:
        self.rtt: float | None = None
        self._host = host
        self._port = port
        self._first_peers: dict[int, str] = {}  # by IP version, as one machine often has an address of each
        self._has_several_peers = False

    def replica_at(self, sock: Any, headers: Iterable[Header]) -> str | None:
        """The socket's peer, if that tells replicas apart, as behind a headless Kubernetes service.

        A name with one address may hide many replicas, and the addresses of a CDN or a proxy are no
        replicas. So the name must have led to several private addresses that answer as engines do.
        """
        if self._port in _LOAD_BALANCER_PORTS:
            return None
        try:
            host, port = sock.getpeername()[:2]
            if port != self._port or host == self._host:  # a forward proxy; an address and not a name
                return None
            address = ip_address(host)
        except Exception:  # no socket, a Unix one, or one that is closed already
            return None
        if address.is_global or any(map(_is_from_proxy, headers)):
            return None
        if self._first_peers.setdefault(address.version, host) != host:
            self._has_several_peers = True
        name = f"[{host}]:{port}" if address.version == 6 else f"{host}:{port}"
        return name if self._has_several_peers else None


def _is_from_proxy(header: Header) -> bool:
    name = header[0].lower()
    return name in _PROXY_HEADERS or (name == b"server" and header[1].lower().startswith(_PROXY_SERVERS))
