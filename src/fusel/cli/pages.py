"""`fusel explain`: chooses the kind of page, and writes it."""

from collections.abc import Sequence

import click

from fusel.cli.arrays import random_arguments
from fusel.compiler.store.files import writing
from fusel.distributed.deadlock import DeadlockError
from fusel.distributed.plan import GroupPlan
from fusel.hlo.module import Module
from fusel.hlo.text.source import printable
from fusel.report.group_page import group_page
from fusel.report.module_page import module_page
from fusel.report.page import Page


def explain_modules(modules: Sequence[Module], replicas: int | None) -> Page:
    """A deadlock is something to explain. Any other fault is an error."""
    try:
        plan = GroupPlan(modules, replicas)
    except DeadlockError as error:
        click.echo("fusel: note: the group has a deadlock, whose cycle the page marks", err=True)
        return group_page(modules, replicas, error.cycle)
    if plan.notice:
        click.echo(f"fusel: note: {plan.notice}", err=True)
    if not plan.is_solitary:
        return group_page(plan.modules, replicas)
    (module,) = plan.modules
    return module_page(module, lambda: random_arguments(module.entry.parameters))


def explain_model(path: str, signature_name: str | None, fetches: Sequence[str]) -> Page:
    from fusel.cli.models import whole_request
    from fusel.report.model_page import clustering_as_marked, model_page
    from fusel.tf import load

    graph = load(path)
    if marked := clustering_as_marked(graph):
        click.echo("fusel: note: the graph is already marked, so it is shown as it is", err=True)
        return model_page(path, [marked])
    return model_page(path, whole_request(graph, signature_name, fetches).clusterer.reached)


def write_page(page: Page, path: str) -> None:
    with writing(path) as file:
        file.write(page.html().encode())
    click.echo(printable(f"wrote {path}"))
