"""Download and extraction of public datasets on first use."""

import hashlib
import http.client
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from mscvit_mm.datasets.sources.directories import list_image_directories
from mscvit_mm.utils.console import create_progress_bar
from mscvit_mm.utils.errors import UserError
from mscvit_mm.utils.files import atomic_write


def _extract_tar(archive: Path, directory: Path) -> None:
    """Extract only regular files within `directory`; Debian 12's Python has no tarfile filter."""
    with tarfile.open(archive) as tar:
        for member in tar:
            target_path = (directory / member.name).resolve()
            if member.isfile() and target_path.is_relative_to(directory.resolve()):
                target_path.parent.mkdir(parents=True, exist_ok=True)
                target_path.write_bytes(tar.extractfile(member).read())  # type: ignore[union-attr]


@dataclass(frozen=True)
class DownloadResource:
    """A downloadable dataset file or archive.

    Args:
        url: URL of the file.
        md5: Expected MD5 hex digest of the file.
        output_name: Name of the file itself, or of the file or directory that it extracts to.
    """

    url: str
    md5: str
    output_name: str

    def ensure_available(self, root: Path) -> None:
        """Download and extract the resource as needed, using existing files without verification.

        Args:
            root: Directory in which to create `output_name`.

        Raises:
            UserError: If `root` contains another image dataset, or the download, checksum or
                extraction fails.
        """
        if (root / self.output_name).exists():
            return
        root.mkdir(parents=True, exist_ok=True)
        if len(list_image_directories(root)) > 1:
            raise UserError(
                f"{root} contains image directories, but not this dataset's {self.output_name}.\n"
                f"To train on those images, run: mscvit train {root}"
            )
        with FileLock(root / ".download.lock"):  # All ranks of a distributed run call this.
            if (root / self.output_name).exists():
                return
            file = root / self.url.rsplit("/", 1)[1]
            if not file.exists():
                self._download_file(file)
            if file.name != self.output_name:
                self._extract_archive(file)

    def ensure_directory(self, root: Path, marker_file: str) -> Path:
        """Locate the extracted dataset, downloading it if necessary.

        Args:
            root: The extracted directory or its parent.
            marker_file: Name of a file that identifies the extracted directory.

        Returns:
            `root` if it contains `marker_file`, or else `root / output_name`.

        Raises:
            UserError: If `ensure_available` fails.
        """
        if (root / marker_file).is_file():
            return root
        self.ensure_available(root)
        return root / self.output_name

    def _download_file(self, target_path: Path) -> None:
        digest = hashlib.md5(usedforsecurity=False)
        hint = f"Download it manually and save it as {target_path}."
        with atomic_write(target_path) as file, create_progress_bar() as progress_bar:
            try:
                with urllib.request.urlopen(self.url, timeout=30) as response:
                    task = progress_bar.add_task(
                        f"Downloading {target_path.name}", total=response.length
                    )
                    while chunk := response.read(1 << 20):
                        digest.update(chunk)
                        progress_bar.advance(task, file.write(chunk))
            except (OSError, http.client.HTTPException) as error:
                cause = getattr(error, "reason", error)
                raise UserError(f"Cannot download {self.url} ({cause}).\n{hint}") from error
            if digest.hexdigest() != self.md5:
                raise UserError(
                    f"Checksum mismatch for {self.url}: MD5 is {digest.hexdigest()}, "
                    f"expected {self.md5}.\n{hint}"
                )

    def _extract_archive(self, archive: Path) -> None:
        # A temporary directory prevents a partial extraction from appearing complete.
        with tempfile.TemporaryDirectory(dir=archive.parent, prefix=".unpack") as directory:
            try:
                if archive.suffix == ".zip":
                    shutil.unpack_archive(archive, directory)
                else:
                    _extract_tar(archive, Path(directory))
                Path(directory, self.output_name).rename(archive.parent / self.output_name)
            except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
                raise UserError(
                    f"Cannot extract {self.output_name} from {archive} ({error}). "
                    "Delete the archive and retry."
                ) from error
