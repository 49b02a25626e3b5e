"""The job queue's logic, on a plain event loop: who is blamed for a failure, and what Tune hears of it."""

import asyncio

import pytest

from sweeps.cluster.slots.queue import JobQueue
from sweeps.protocol import Event, Failure, Outcome

FULL = Outcome(failure=Failure("memory", "CUDA out of memory"))
DONE = Outcome({"state": "complete"})


def run_jobs(count, slots, outcome_of):
    """Each job's final outcome, all notes, and the (slot, job) of every try. `outcome_of(slot, job)` does a job."""
    tries, notes, outcomes = [], [], {}

    async def slot(queue, number):
        events = []
        while job := await queue.take(number, f"slot {number}", events, 10):
            tries.append((number, int(job)))
            outcome = outcome_of(number, int(job))
            await asyncio.sleep(0 if outcome.failure else 0.002)  # a broken slot is always the quickest to ask again
            events = [Event("end", outcome)]

    async def trials(queue, waiting):
        for job in waiting:
            await queue.post(job, str(job), f"trial {job}", str(job).encode())
            while job not in outcomes:
                for event in await queue.read(str(job), 10):
                    notes.append(event.content) if event.kind == "note" else outcomes.update({job: event.content})

    async def main():
        queue, waiting = JobQueue(slots, retries=3), iter(range(count))
        workers = [asyncio.create_task(slot(queue, number)) for number in range(slots)]
        await asyncio.gather(*(trials(queue, waiting) for _ in range(slots)))
        await queue.close()
        await asyncio.gather(*workers)

    asyncio.run(asyncio.wait_for(main(), 20))
    return outcomes, notes, tries


@pytest.mark.parametrize(("slots", "broken"), [(2, {0}), (2, {1}), (4, {0, 1}), (4, {0, 1, 3})])
def test_broken_slots_cost_no_trial_and_are_retired_by_name(slots, broken):
    outcomes, notes, tries = run_jobs(20, slots, lambda slot, job: FULL if slot in broken else DONE)
    assert list(outcomes.values()) == [DONE] * 20
    retired = {number for number in range(slots) if any(f"No more jobs go to slot {number}," in note for note in notes)}
    assert retired == broken
    assert not [slot for slot, job in tries if slot in broken and job >= 12]


@pytest.mark.parametrize("slots", [1, 2, 4])
def test_a_trial_that_fails_everywhere_is_charged_and_no_slot_is(slots):
    outcomes, notes, tries = run_jobs(20, slots, lambda slot, job: FULL if job % 3 else DONE)
    assert {job for job, outcome in outcomes.items() if outcome == FULL} == {job for job in range(20) if job % 3}
    assert all(2 <= sum(job == failing for _, job in tries) <= max(2, slots) for failing in (1, 10, 19))
    assert not [note for note in notes if "No more jobs" in note]


def test_a_bug_is_not_tried_again():
    bug = Outcome(failure=Failure("bug", "IndexError"))
    outcomes, notes, tries = run_jobs(1, 2, lambda slot, job: bug)
    assert (outcomes, notes, len(tries)) == ({0: bug}, [], 1)


@pytest.mark.parametrize(("verdict", "again"), [("go_on", b"job"), ("dismiss", None)])
def test_a_job_whose_worker_dies_at_a_rung_runs_again_only_if_it_was_to_go_on(verdict, again):
    async def main():
        queue = JobQueue(1, retries=3)
        await queue.post(0, "address", "trial 0", b"job")
        await queue.take(0, "slot 0", [], 1)
        asked = asyncio.create_task(queue.ask(0, []))
        assert await queue.read("address", 1) == [Event("rung")]
        down = asyncio.create_task(queue.down(0, "its worker died"))
        await asyncio.sleep(0)
        await getattr(queue, verdict)(0)
        await asyncio.gather(asked, down)
        return await queue.take(0, "slot 0", [], 0.01)

    assert asyncio.run(main()) == again


@pytest.mark.parametrize("noticed_first", [True, False])
def test_a_job_does_not_stay_with_a_worker_that_was_killed_while_it_waited(noticed_first):
    async def main():
        queue = JobQueue(1, retries=3)
        left_behind = asyncio.create_task(queue.take(0, "slot 0", [], 10))
        await asyncio.sleep(0.01)
        if noticed_first:
            await queue.down(0, "its worker died")
        await queue.post(0, "address", "trial 0", b"job")
        await left_behind
        return await queue.take(0, "slot 0", [], 0.1)

    assert asyncio.run(asyncio.wait_for(main(), 20)) == b"job"
