"""Seeded random groups, against a simulation, the interpreter and a rebuild."""

import random

import numpy as np
import pytest
from support.groups import RandomGroup

import fusel
from fusel.distributed.deadlock import DeadlockError
from fusel.distributed.plan import GroupPlan
from fusel.distributed.reference import evaluate_group


def verdict(group):
    try:
        group.verify()
    except DeadlockError as error:
        return error
    return None


def test_every_verdict_agrees_with_a_simulation():
    deadlocks = 0
    for seed in range(200):
        generated = RandomGroup(seed)
        group = fusel.ModuleGroup(generated.texts)
        error = verdict(group)
        assert (error is None) == generated.scope.can_finish(), seed
        deadlocks += error is not None
        cycle = error.cycle if error else ()
        for wait, following in zip(cycle, cycle[1:] + cycle[:1], strict=True):
            assert wait.awaited in following.members
            assert wait.awaited.instruction in group.predecessors(wait.waiter.instruction)
    assert 30 < deadlocks < 170


@pytest.mark.parametrize("seed", range(20))
def test_a_group_that_verifies_runs_to_the_interpreters_result(seed):
    group = fusel.ModuleGroup(RandomGroup(seed, disorder=0.1).texts)
    if verdict(group):
        with pytest.raises(DeadlockError):
            group.run()
    else:
        np.testing.assert_array_equal(group.run(), evaluate_group(GroupPlan(group.modules), None))


def pairs(reachability, instructions):
    return {(x, y) for x in instructions for y in instructions if reachability.is_reachable(x, y)}


@pytest.mark.parametrize("seed", range(8))
def test_an_updated_reachability_map_equals_a_rebuilt_one(seed):
    group, pick = fusel.ModuleGroup(RandomGroup(seed, disorder=0).texts), random.Random(seed)
    instructions = [x for module in group.modules for x in module.entry.instructions]
    reachability = group.reachability()
    for _ in range(12):
        x, y = pick.sample(list(pick.choice(group.modules).entry.instructions), 2)
        if ordered := [each for each in instructions if each.control_predecessors and pick.random() < 0.2]:
            y = ordered[0]
            y.drop_control_edge(y.control_predecessors[0])
        elif not reachability.is_reachable(y, x):
            y.run_after(x)
        reachability.update(y)
        assert pairs(reachability, instructions) == pairs(group.reachability(), instructions)


def test_predecessors_and_successors_mirror_each_other_without_repeats():
    for seed in range(20):
        group = fusel.ModuleGroup(RandomGroup(seed).texts)
        instructions = [x for module in group.modules for c in module.computations() for x in c.instructions]
        forward = [(x, y) for x in instructions for y in group.successors(x)]
        backward = [(x, y) for y in instructions for x in group.predecessors(y)]
        assert set(forward) == set(backward)
        assert len(forward) == len(backward) == len(set(forward))
