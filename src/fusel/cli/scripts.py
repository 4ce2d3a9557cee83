"""`fusel profile`: runs a script as Python would, but with JAX on fusel and under a profile."""

import os
import runpy
import sys
import traceback
from collections.abc import Sequence

import click

from fusel.hlo.text.source import printable
from fusel.jax.platform import PLATFORM
from fusel.report.nans import NanError
from fusel.report.session import Session

_INTERRUPTED = 130


def profile_script(script: str, arguments: Sequence[str], output: str | None, nan: bool) -> int:
    """The exit status."""
    os.environ |= {"JAX_PLATFORMS": PLATFORM, "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "-1"}
    page = output and os.path.abspath(output)  # The script may change the folder.
    sys.argv, status = [script, *arguments], 1
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    session, process = Session(nan=nan, is_printed=False), os.getpid()
    try:
        with session:
            status = _run(os.path.abspath(script), session)
    except NanError as error:
        click.echo(str(error), err=True)
        status = 1
    if os.getpid() != process:  # A child that the script forked ends here too.
        return status
    if not session.nan_error:
        click.echo(f"\n{session}")
        if nan:
            click.echo("\nNo NaN was made that reached a result.")
    if page:
        session.write_page(page)
        click.echo(printable(f"wrote {output}"))
    return status


def _run(path: str, session: Session) -> int:
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        if not session.nan_error:
            traceback.print_exception(type(error), error, frames)
        return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0
