import threading

from tensoryard.store.sweeper import Sweeper


def test_a_sweep_that_raises_is_logged_and_the_next_one_runs(caplog):
    sweeps, again = [], threading.Event()

    def sweep():
        sweeps.append(threading.current_thread())
        if len(sweeps) == 1:
            raise OSError("the disk has gone")
        again.set()

    with Sweeper("drafts", sweep, 0.001, wait=True):
        assert again.wait(30)
    (record,) = caplog.records
    assert (record.message, record.sweeper) == ("sweep failed", "drafts")
    assert "the disk has gone" in caplog.text
    assert not sweeps[0].is_alive()
