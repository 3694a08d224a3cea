"""Lists and reads the files within tar and zip archives. Nothing is unpacked to disk."""

import io
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from ..errors import PhotoError

ARCHIVES = (".tar", ".tar.gz", ".tgz", ".zip")
MAX_MEMBER_BYTES = 512 << 20


class Member(NamedTuple):
    """A file within an archive."""

    archive: str
    changed: int  # the archive's modification time
    size: int
    place: int  # its offset in a tar file, or its number in a zip file
    content: bytes | None = None  # a compressed tar file can only be read from its start

    def read(self) -> bytes:
        if self.size > MAX_MEMBER_BYTES:
            limit = MAX_MEMBER_BYTES >> 20
            raise PhotoError(f"it is over the limit of {limit} MB for a photo in an archive")
        if self.content is not None:
            return self.content
        if _is_zip(self.archive):
            opened = _opened_zip(self.archive, self.changed)
            if (entry := opened.infolist()[self.place]).flag_bits & 1:
                raise PhotoError("its archive needs a password")
            with opened.open(entry) as packed:
                return packed.read(self.size)  # the size is only the header's word
        with open(self.archive, "rb") as file:
            file.seek(self.place)
            return file.read(self.size)


def members(path: str, changed: int, wanted: Callable[[str], bool]) -> Iterator[tuple[str, Member]]:
    """The wanted files, by name. Raises PhotoError on reaching any damage."""
    try:
        yield from (_in_zip if _is_zip(path) else _in_tar)(path, changed, wanted)
    except Exception as error:  # each kind of compression raises its own kinds
        if isinstance(error, OSError) and error.strerror:
            raise
        cause = str(error).partition("\n")[0].rstrip(":")
        raise PhotoError(f"it is damaged, or is not a tar or zip file: {cause}") from error


def _is_zip(path: str) -> bool:
    return path.lower().endswith(".zip")


@lru_cache(4)
def _opened_zip(path: str, changed: int) -> zipfile.ZipFile:
    """Opening reads the whole index, so it is not done for each member. Threads may share it."""
    return zipfile.ZipFile(path)


def _in_zip(path: str, changed: int, wanted: Callable[[str], bool]) -> Iterator[tuple[str, Member]]:
    for number, entry in enumerate(_opened_zip(path, changed).infolist()):
        name = entry.filename.replace("\\", "/")  # as PowerShell writes them
        if not name.endswith("/") and wanted(name):
            yield name, Member(path, changed, entry.file_size, number)


def _in_tar(path: str, changed: int, wanted: Callable[[str], bool]) -> Iterator[tuple[str, Member]]:
    with tarfile.open(path) as archive:
        file, plain = archive.fileobj, isinstance(archive.fileobj, io.BufferedReader)
        for entry in archive:
            if entry.isreg() and wanted(entry.name):
                member = Member(path, changed, entry.size, entry.offset_data)
                if not plain and entry.size <= MAX_MEMBER_BYTES:
                    file.seek(entry.offset_data)
                    member = member._replace(content=file.read(entry.size))
                yield entry.name, member
        # tarfile takes a header that is cut short or damaged for the end.
        if plain:
            file.seek(archive.offset)
        # Reading a compressed file to its end also checks its checksum.
        if any(file.read(tarfile.BLOCKSIZE if plain else 1 << 20)):
            raise tarfile.ReadError("a header is damaged")
