"""What may be shown of a URL. Cameras and servers put secrets in its path and query too."""

import re
from pathlib import Path

_SCHEME = re.compile(r"([a-z][a-z\d+.-]+):/", re.IGNORECASE)
# With an @ after the host, a part of a password could be taken for the host.
_PARTS = re.compile(
    r"[^:]+://(?:[^/?#]*@)?(?P<host>(?:[\w.-]+|\[[\w:]+\])(?::\d+)?)(?P<path>/[^@?#]*)?([?#][^@]*)?"
)


def scheme_of(source: str) -> str | None:
    """In lower case, or None if `source` is no URL."""
    match = _SCHEME.match(source)
    return match[1].lower() if match else None


def without_secrets(source: str) -> str:
    """A URL's scheme and host. Any other source is returned as it is."""
    if not (scheme := scheme_of(source)):
        return source
    parts = _PARTS.fullmatch(source)
    return f"{scheme}://{parts['host']}/..." if parts else f"{scheme}://..."


def host_name(url: str) -> str:
    """The host and port, fit for a file's name."""
    parts = _PARTS.fullmatch(url)
    return re.sub(r"[\[\]:]+", "_", parts["host"]).strip("_.") if parts else "stream"


def file_name(url: str) -> Path | None:
    """The last part of the path, if it is a plain name, with no parameters in it."""
    parts = _PARTS.fullmatch(url)
    plain = parts and re.search(r"/(\w[\w.-]{0,100}\.\w+)$", parts["path"] or "")
    return Path(plain[1]) if plain else None
