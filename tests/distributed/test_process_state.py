"""Library calls leave the state of the calling process unchanged."""

import ctypes
import os
import signal
import threading
import time

import pytest
import torch
from helpers import TINY_CONFIG

import cpn
from cpn.distributed import devices, process, signals
from cpn.distributed.communicator import Communicator


@pytest.mark.slow
def test_training_restores_threads_random_state_handlers_and_environment(tmp_path, monkeypatch):
    def get_process_state():
        handlers = [signal.getsignal(signal_number) for signal_number in signals.STOP_SIGNALS]
        return torch.get_num_threads(), torch.get_rng_state().tolist(), handlers, dict(os.environ)

    def on_epoch(_):
        threads.append(torch.get_num_threads())

    cpn.train(TINY_CONFIG | {"deterministic": False}, output_path=tmp_path, dry_run=True)  # imports
    monkeypatch.setattr(devices, "limit_thread_count", lambda _: 3)
    initial_state, threads = get_process_state(), []
    cpn.train(TINY_CONFIG | {"deterministic": False, "epochs": 1}, output_path=tmp_path, workers=0, on_epoch=on_epoch)
    assert threads == [3] and get_process_state() == initial_state


def test_only_the_owner_tunes_the_allocator(monkeypatch):
    loaded = []
    monkeypatch.setattr(ctypes, "CDLL", lambda name, load=ctypes.CDLL: loaded.append(name) or load(name))
    process.retain_freed_memory()
    assert not loaded
    with process.own_process():
        process.retain_freed_memory()
    assert loaded == [None]


@pytest.mark.parametrize(("owned", "message"), [(True, "so the job ends"), (False, "Warning: training has made no")])
def test_stall_aborts_the_command_but_only_warns_in_a_single_process_script(
    tmp_path, monkeypatch, capfd, owned, message
):
    aborted = threading.Event()
    monkeypatch.setattr(Communicator, "abort", lambda *_: aborted.set())
    monkeypatch.setattr(process, "is_owned", lambda: owned)
    config = TINY_CONFIG | {"epochs": 1, "stall_minutes": 0.01}
    cpn.train(config, output_path=tmp_path, on_epoch=lambda _: aborted.wait(60 if owned else 4))
    assert aborted.is_set() == owned and message in capfd.readouterr().err


def test_a_second_ctrl_c_interrupts_a_library_call(monkeypatch):
    monkeypatch.setattr(signals, "FORCE_QUIT_SECONDS", 0.01)
    with pytest.raises(KeyboardInterrupt), signals.defer_signals():
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.05)
        signal.raise_signal(signal.SIGINT)
    assert not signals.is_stop_requested()


def test_deferral_on_another_thread_does_not_retain_a_stop_request():
    entered, done = threading.Event(), threading.Event()

    def hold_deferral():
        with signals.defer_signals():
            entered.set()
            done.wait()

    threading.Thread(target=hold_deferral).start()
    entered.wait()
    with signals.defer_signals():
        signal.raise_signal(signal.SIGINT)
    is_still_requested = signals.is_stop_requested()
    done.set()
    assert not is_still_requested
