"""Sections run one at a time, and none can block the others for longer than its time slice."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from cds_service.web.scheduling import FifoScheduler

TIMEOUT_SECONDS = 30


def run_section(scheduler):
    with scheduler.enter_section():
        pass


def test_section_waits_until_the_previous_one_is_left():
    scheduler = FifoScheduler(2 * TIMEOUT_SECONDS)
    with ThreadPoolExecutor() as executor, scheduler.enter_section() as leave_section:
        futures = [executor.submit(run_section, scheduler) for _ in range(3)]
        assert not wait(futures, 0.1).done
        leave_section()
        assert not wait(futures, TIMEOUT_SECONDS).not_done


def test_stalled_section_does_not_block_the_next():
    scheduler = FifoScheduler(0.01)
    with ThreadPoolExecutor() as executor, scheduler.enter_section():
        executor.submit(run_section, scheduler).result(TIMEOUT_SECONDS)


def test_failed_section_releases_the_next():
    scheduler = FifoScheduler(2 * TIMEOUT_SECONDS)
    with pytest.raises(KeyError), scheduler.enter_section():
        raise KeyError
    with ThreadPoolExecutor() as executor:
        executor.submit(run_section, scheduler).result(TIMEOUT_SECONDS)
