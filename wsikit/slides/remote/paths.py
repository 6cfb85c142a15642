"""A URL that stands in for a `Path`, and never shows its credentials."""

import errno
import hashlib
import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from wsikit.errors import StorageError, UsageError
from wsikit.interface.credentials import LOGIN, SESSION
from wsikit.slides.remote import transfers
from wsikit.slides.remote.ranges import RemoteFile, Stream
from wsikit.slides.remote.transfers import AccessDeniedError, RemoteStatus

ZARR_MARKERS = "zarr.json", ".zgroup", ".zarray"

# A `Path` that was made of a URL has only one slash left.
_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+):/+")
_SCHEMES = {"s3": "s3", "gs": "gs", "gcs": "gs", "https": "https", "http": "http"}
# The fields of a query that are credentials. Any other field may say which file is meant.
_CREDENTIAL = re.compile(
    r"(x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|key-pair-id|sig"
    r"|pass(word|wd|phrase|code|key)|pwd|.*secret([_-]?(access)?[_-]?key)?)=|pass=(?!\d{1,2}$)",
    re.IGNORECASE,
)
# These belong to a signature only beside it: elsewhere `sp` may be a specimen.
_SIGNED_WITH = {
    "sig": {"se", "sp", "sr", "st", "sv", "spr", "srt", "ss"}
    | {"skoid", "sktid", "ske", "sks", "skt", "skv"},
    "signature": {"expires", "policy"},
}
_TOKEN_IN_PATH = re.compile(r"(?:;|%3B)[\w.-]*token(?:=|%3D)[^;/]*", re.IGNORECASE)
_TAG_LENGTH = 12
_TAG = re.compile(f"[0-9a-f]{{{_TAG_LENGTH}}}")
_WILDCARD = re.compile(r"[*?]")
_ANY_FOLDERS = "**"

# Annotations say `Path` for both. The class has the part of its interface that reading needs.
_Base: Any = Path if TYPE_CHECKING else object


def is_url(name: object) -> bool:
    """Return whether a name starts with a scheme, such as `s3://`."""
    return bool(_SCHEME.match(str(name)))


def as_path(name: str | os.PathLike[str]) -> Path:
    """Return a local `Path`, or a `RemotePath` for a URL. No request is made."""
    if isinstance(name, RemotePath):
        return name
    text = os.fspath(name)
    scheme = _SCHEME.match(text)
    if not scheme:
        return Path(text)
    protocol = _SCHEMES.get(scheme[1].lower())
    if not protocol:
        raise UsageError(f"{text} is a URL that wsikit cannot read. Use s3://, gs:// or https://.")
    address = text[scheme.end() :]
    login_match = re.match(LOGIN, address)
    login = login_match[0] if login_match else ""
    address = address.removeprefix(login)
    if transfers.is_web(protocol):
        return _web_path(protocol, login, address)
    if login or re.search(r"\?[\w-]+=", address):
        raise UsageError(
            f"{protocol}://{address.partition('?')[0]} cannot take a password or a query. Put "
            "credentials where the cloud's own tools find them, or give an https:// URL."
        )
    return RemotePath(protocol, address.rstrip("/"))


def _web_path(protocol: str, login: str, address: str) -> "RemotePath":
    """Return the path of a web address, with its credentials set apart."""
    address, _, fragment = address.partition("#")
    place, _, query = address.partition("?")
    naming_fields = _naming_fields(query) + _TOKEN_IN_PATH.findall(place)
    if naming_fields:
        tag = hashlib.sha256(os.fsencode("&".join(naming_fields))).hexdigest()[:_TAG_LENGTH]
    else:
        # The text of a path that had a tag still has it.
        tag = fragment if _TAG.fullmatch(fragment) else ""
    # A session ends the URL of every file beside this one too. A slash before a query is kept.
    ending_match = re.search(rf"/?(?:{SESSION})+$|/$" if query else rf"(?:{SESSION})+$", place)
    ending = ending_match[0] if ending_match else ""
    place = place.removesuffix(ending).rstrip("/")
    return RemotePath(protocol, place, tag, login, query, ending)


def _naming_fields(query: str) -> list[str]:
    """Return the fields of a query that may say which file is meant, in sorted order."""
    fields = sorted(filter(None, query.split("&")))
    names = [field.partition("=")[0].lower() for field in fields]
    signed = set()
    for name in names:
        signed |= _SIGNED_WITH.get(name, set())
    return [
        field
        for field, name in zip(fields, names, strict=True)
        if name not in signed and not _CREDENTIAL.match(field)
    ]


def real_name(path: Path) -> str:
    """Return a text that is equal for two names of one file. In a key, `//` is not `/`."""
    return str(path) if isinstance(path, RemotePath) else os.path.realpath(path)


def shown(name: str) -> str:
    """Return a path or a URL as the user wrote it, less any credentials."""
    return str(as_path(name)) if is_url(name) else name


class RemotePath(_Base):
    """A URL with the part of `Path`'s interface that reading needs.

    Its text has no password, session or query. Only `url` and a pickle hold those.
    URLs whose queries name different files are told apart by a short hash, as in `get#1f0c…`.
    What the server said of the file is kept. A `copy` asks again.
    A bucket's URL with wildcards, which no key is named by, is a folder of what they match.
    """

    def __init__(
        self,
        protocol: str,
        place: str,
        tag: str = "",
        login: str = "",
        query: str = "",
        ending: str = "",
    ) -> None:
        self._protocol = protocol
        self._place = place
        self._tag = tag
        self._secrets = login, query, ending
        self.is_listable = not transfers.is_web(protocol)
        self._shown = place if self.is_listable else re.sub(SESSION, "", place)
        names = place if self.is_listable else unquote(self._shown)
        self.parts = f"{protocol}:", *names.split("/")
        last = PurePosixPath(self.parts[-1])
        self.name = last.name
        self.stem = last.stem
        self.suffix = last.suffix
        self._status: RemoteStatus | None = None
        self._is_absent = False
        self._children: dict[str, RemotePath] | None = None

    @property
    def url(self) -> str:
        """The address to request, with its credentials."""
        if self.is_listable:
            return str(self)
        login, query, ending = self._secrets
        if login:
            login = quote(login.removesuffix("@"), safe="%:") + "@"
        target = self._place + ending
        if query:
            target += f"?{query}"
        return f"{self._protocol}://{login}{transfers.escaped(target)}"

    def __str__(self) -> str:
        text = f"{self._protocol}://{self._shown}"
        return f"{text}#{self._tag}" if self._tag else text

    __fspath__ = as_posix = __str__

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return RemotePath, (self._protocol, self._place, self._tag, *self._secrets)

    def __hash__(self) -> int:
        return hash(str(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and str(self) == str(other)

    def __lt__(self, other: Path) -> bool:
        return self.parts < other.parts

    def __gt__(self, other: Path) -> bool:
        return self.parts > other.parts

    def __truediv__(self, name: str | os.PathLike[str]) -> "RemotePath":
        text = os.fspath(name)
        if self._children is not None and text in self._children:
            return self._children[text]
        child = self._with_place(f"{self._place}/{text if self.is_listable else quote(text)}")
        # What is known of this path may spare a request for the child.
        is_unlisted = self._children is not None and "/" not in text
        is_under_a_file = self._status is not None and not self._status.is_dir
        child._is_absent = is_unlisted or is_under_a_file
        return child

    @property
    def parent(self) -> "RemotePath":
        return self._with_place(self._place.rpartition("/")[0] or self._place)

    @property
    def parents(self) -> list["RemotePath"]:
        return [self.parent, *self.parent.parents] if "/" in self._place else []

    def with_suffix(self, suffix: str) -> "RemotePath":
        return self.parent / (self.stem + suffix)

    def is_relative_to(self, other: Path) -> bool:
        start = self._start_under(other)
        return self.parts[: len(start)] == start

    def relative_to(self, other: Path) -> Path:
        if not self.is_relative_to(other):
            raise ValueError(f"{self} is not under {other}")
        return Path(*self.parts[len(self._start_under(other)) :])

    def absolute(self) -> "RemotePath":
        return self

    resolve = expanduser = absolute

    def samefile(self, other: Path) -> bool:
        self.stat()  # It raises if this file is gone, as a `Path` does.
        return self == other

    def stat(self) -> RemoteStatus:
        if self._is_absent:
            raise FileNotFoundError(errno.ENOENT, "No such file on the server", str(self))
        self._status = self._status or self._ask()
        return self._status

    def exists(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.stat())
        return False

    def is_dir(self) -> bool:
        return self.exists() and self.stat().is_dir

    def is_file(self) -> bool:
        return self.exists() and not self.stat().is_dir

    def iterdir(self) -> Iterator["RemotePath"]:
        if self._children is None and _WILDCARD.search(self._place):
            self.exists()  # It finds what the wildcards match.
        if self._children is None:
            self._children = self._listed(recursive=False)
        return iter(self._children.values())

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        if not self.is_listable:
            return
        with suppress(FileNotFoundError):
            yield from (child for child in self.iterdir() if fnmatchcase(child.name, pattern))

    def rglob(self, pattern: str) -> Iterator["RemotePath"]:
        files = self._listed(recursive=True).values()
        return (file for file in files if fnmatchcase(file.name, pattern))

    def open(self, mode: str = "r", **text_options: Any) -> Any:
        if mode == "rb":
            return Stream(self.open_ranges())
        return io.TextIOWrapper(io.BytesIO(self.read_bytes()), **text_options)

    def open_ranges(self) -> RemoteFile:
        """Return this file, to be read by ranges."""
        return RemoteFile(self, self.url, self.stat())

    def read_bytes(self) -> bytes:
        if self._is_absent:
            self.stat()  # It raises.
        return transfers.read_bytes(self.url)

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def _with_place(self, place: str) -> "RemotePath":
        """Return another path on the same server, with the same credentials."""
        login, query, ending = self._secrets
        return RemotePath(self._protocol, place, self._tag, login, query, ending.lstrip("/"))

    def _start_under(self, folder: Path) -> tuple[str, ...]:
        """Return the parts of `folder`, up to its first wildcard unless this path has that too."""
        if self.parts[: len(folder.parts)] == folder.parts:
            return folder.parts
        return _before_wildcards(folder.parts)

    def _find_matches(self) -> bool:
        """Make this the folder of what its wildcards match. Return whether there is any."""
        fixed = _before_wildcards(self.parts)
        if not self.is_listable or fixed == self.parts or len(fixed) < 2:
            return False
        patterns = self.parts[len(fixed) :]
        matches = self._with_place("/".join(fixed[1:]))._matching({patterns})
        self._children = matches or None
        return bool(matches)

    def _matching(self, patterns: set[tuple[str, ...]]) -> dict[str, "RemotePath"]:
        """Return the children that match a pattern, and the folders that lead to a match."""
        matches = {}
        for name, child in self._listed(recursive=False).items():
            remaining = set()
            for pattern in patterns:
                remaining |= _remaining(pattern, name)
            if () in remaining:
                matches[name] = child
            elif remaining and child.is_dir():
                child._children = child._matching(remaining)
                if child._children:
                    matches[name] = child
        return matches

    def _listed(self, recursive: bool) -> dict[str, "RemotePath"]:
        """List this folder, and return each entry by its name, with its status known."""
        found = {}
        for name, status in transfers.listing(self.url, recursive=recursive).items():
            found[name] = self._with_place(f"{self._place}/{name}")
            found[name]._status = status
        return found

    def _ask(self) -> RemoteStatus:
        """Ask the server about this path. A web server has no folders, so look for a store too."""
        fault: Exception | None = None
        try:
            status = transfers.status(self.url)
            if not status.is_page:
                return status
        except (FileNotFoundError, AccessDeniedError) as error:
            if isinstance(error, FileNotFoundError) and self._find_matches():
                return RemoteStatus(is_dir=True)
            if self.is_listable or self.name in ZARR_MARKERS:
                raise
            fault = error
        store_status = self._ask_as_zarr()
        if store_status:
            return store_status
        if fault:
            raise fault
        return status

    def _ask_as_zarr(self) -> RemoteStatus | None:
        """Return the status of a folder, if the server has the metadata of a Zarr store here."""
        for name in ZARR_MARKERS:
            with suppress(FileNotFoundError, StorageError):
                marker = transfers.status(self._with_place(f"{self._place}/{name}").url)
                if not marker.is_page:
                    return marker._replace(is_dir=True)
        return None


def _before_wildcards(parts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(takewhile(lambda part: not _WILDCARD.search(part), parts))


def _remaining(pattern: tuple[str, ...], name: str) -> set[tuple[str, ...]]:
    """Return what is left of a pattern once it has matched a name, in each way that it can."""
    first = pattern[0]
    rest = pattern[1:]
    if first == _ANY_FOLDERS and rest:
        return {pattern} | _remaining(rest, name)
    return {rest} if fnmatchcase(name, first) else set()
