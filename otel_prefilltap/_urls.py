"""URLs as people type them. No message repeats one, since it may hold a password."""

import httpx

_MAX_PORT = 65535


def http_url(text: str) -> httpx.URL:
    """The scheme may be left out. Raises ValueError."""
    text = text.strip()
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and (url.port is None or 0 < url.port <= _MAX_PORT):
            return url
    except (ValueError, httpx.InvalidURL):
        pass
    raise ValueError("it must be an HTTP URL, such as http://localhost:8000")


def without_secrets(url: httpx.URL | str) -> str:
    """Less the two parts in which a password or a key may be."""
    return str(httpx.URL(url).copy_with(userinfo=b"", query=None))
