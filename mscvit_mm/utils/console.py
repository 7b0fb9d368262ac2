"""Terminal messages and progress bars, which only the main process prints."""

import re
import sys

from mmengine.dist import is_main_process
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def sanitize_text(text: str) -> str:
    """Remove the escape codes that file and class names could send to the terminal.

    Args:
        text: Text to sanitize.

    Returns:
        `text` with '?' for each surrogate or control character other than tab and newline.
    """
    return _CONTROL_CHARACTERS.sub("?", text)


def print_message(text: str) -> None:
    """Print a sanitized message from the main process.

    Args:
        text: Message to print.
    """
    if is_main_process():
        print(sanitize_text(text), flush=True)


def create_progress_bar() -> Progress:
    """Create a progress bar that shows the remaining time.

    Returns:
        A transient progress bar, which is disabled if stderr is redirected.
    """
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=120,
        redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
        disable=not (sys.stderr and sys.stderr.isatty() and is_main_process()),
    )


def format_duration(seconds: float) -> str:
    """Format a duration for display.

    Args:
        seconds: Duration in seconds.

    Returns:
        A string such as '42 s', '12 min' or '2.5 h'.
    """
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
