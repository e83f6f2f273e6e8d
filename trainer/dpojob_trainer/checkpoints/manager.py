"""Decides, alike on every rank, when to checkpoint and when to stop."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from safetensors.torch import save

from dpojob_api.status.failures import JobError, Reason
from dpojob_api.status.status import Activity
from dpojob_trainer.algorithms.base import Interrupted
from dpojob_trainer.checkpoints.background import Background
from dpojob_trainer.checkpoints.host_copy import copy_to_host
from dpojob_trainer.checkpoints.room import Room
from dpojob_trainer.checkpoints.state import TrainingState
from dpojob_trainer.checkpoints.store import Store
from dpojob_trainer.distributed.context import RankContext
from dpojob_trainer.distributed.meetings import Meetings
from dpojob_trainer.zero.slices import on_host

# A step that was found sound is saved, unless that takes this long, and this share of the time since the last save.
_SLOW_SECONDS, _SHARE_OF_THE_TIME = 10, 0.05


class CheckpointManager:
    """Decides when to save a checkpoint and when to stop.

    Where there is room, training waits only for a copy of the state, which is then written in the background. At most
    one checkpoint is in flight.

    Every rank must reach the same decision, so each one is put to a vote.
    """

    def __init__(self, context: RankContext, store: Store, state: TrainingState, room: Room) -> None:
        self._job, self._coordinator, self._progress = context.job, context.coordinator, context.progress
        self._device, self._store, self._state = context.device, store, state
        self._background = Background(context.coordinator, context.job.spec.timeouts.stall_seconds)
        self._room, self._has_lacked_room = room, False
        self._saved_step, self._saved_at = state.step, time.monotonic()
        """Of the newest checkpoint, which may be in flight."""
        self._settled_step = state.step
        """Of the newest that every rank knows to be complete."""
        self._began_at, self._save_after = self._saved_at, context.coordinator.save_after()
        self._save_seconds, self._is_in_flight = 0.0, False
        self._lock, self._has_moved_on = threading.Lock(), False

    def _is_late(self) -> bool:
        unsaved, usual = time.monotonic() - self._saved_at, self._job.resolved.checkpoint_every_seconds
        # The longer a start has lasted, the longer it is likely to last, so an early checkpoint's cost does not recur.
        if self._save_after is not None and unsaved >= max(self._save_after, (self._saved_at - self._began_at) / 2):
            return True
        return bool(usual and unsaved >= usual)

    def can_afford_one(self) -> bool:
        """Whether a checkpoint that is not due would cost little.

        Its whole time counts, because the next one, or a stop, may have to wait for it.
        """
        since = time.monotonic() - self._saved_at
        seconds = max(self._save_seconds, since * self._is_in_flight)
        return not self._device.on_any_rank(seconds > max(_SLOW_SECONDS, _SHARE_OF_THE_TIME * since))[0]

    def wait(self) -> None:
        """Waits for the checkpoint in flight, if there is one, and for what was to follow it."""
        if self._is_in_flight:
            self._progress.doing(Activity.CHECKPOINTING)
        self._background.wait()
        self._settled_step = self._saved_step

    def finish(self) -> None:
        """Call it after the last step."""
        self.wait()
        self._room.close()

    def _has_room(self) -> bool:
        shortage = self._room.shortage(self._state.size(self._state.step) // self._coordinator.size)
        if shortage and not self._has_lacked_room:
            self._has_lacked_room = True
            self._progress.say(
                f"Note: training waits while a checkpoint is written. To write it in the background takes "
                f"{shortage.needed / 2**30:,.1f} GiB of free host memory, and a pod or its node has "
                f"{max(0, shortage.free) / 2**30:,.1f} GiB."
            )
        return not shortage

    def _save(self, *, blocking: bool) -> None:
        """Saves the present step. Nothing may be in flight."""
        state, start = self._state, time.monotonic()
        self._progress.doing(Activity.CHECKPOINTING)
        blocking = blocking or not self._has_room()
        metadata = state.metadata()
        algorithm_state = save(state.algorithm.state_dict()) if self._coordinator.rank == 0 else b""
        # A blocking write holds only one file's slices at a time.
        slices = ((name, on_host(part)) for name, part in state.slices()) if blocking else copy_to_host(state.slices())
        kept, waited = self._store.count_in(metadata), None if blocking else time.monotonic() - start

        def write(ranks: Meetings) -> None:
            self._progress.flush()
            folder = self._store.save(metadata, slices, algorithm_state, kept, ranks)
            self._save_seconds = time.monotonic() - start
            self._progress.checkpointed(folder.name, self._save_seconds, waited)
            # From here on a stop ends every rank at once, so rank 0 must have reported.
            ranks.barrier()
            with self._lock:
                self._is_in_flight, self._coordinator.has_unsaved_work = False, self._has_moved_on

        if blocking:
            write(self._coordinator)
            self._settled_step = state.step
        else:
            self._is_in_flight = True
            self._background.submit(f"saving step {state.step}", write)
        self._saved_step, self._saved_at = state.step, time.monotonic()

    def save(self, *, blocking: bool = False) -> None:
        """Saves the step, unless it is saved. Once that is complete, and until the next step, a stop need not wait."""
        is_new = self._state.step > self._saved_step
        if is_new or blocking:
            self.wait()
        if is_new:
            self._has_moved_on = False
            self._save(blocking=blocking)

    def afterwards(self, what: str, work: Callable[[], None]) -> None:
        """Has rank 0 do the work in the background, once the checkpoint in flight is complete."""
        self._background.submit(what, lambda ranks: work() if ranks.rank == 0 else None)

    def prune(self) -> None:
        """Deletes an old checkpoint that was kept as the last sound one or the best, and no longer is."""
        if self._store.count_out(self._state.checks):
            kept = self._store.steps
            self.afterwards("deleting old checkpoints", lambda: self._store.discard_all_but(kept))

    def stop(self) -> NoReturn:
        """Saves any unsaved step, and ends the attempt as preempted."""
        self.before_step()
        self.wait()
        if self._state.step > self._saved_step:
            self._save(blocking=True)
        raise JobError(
            Reason.PREEMPTED, f"The trainer was told to stop, and has a checkpoint of step {self._saved_step}."
        )

    def before_step(self) -> None:
        """From here until the next save is complete, a request to stop waits for a checkpoint."""
        with self._lock:
            self._has_moved_on = self._coordinator.has_unsaved_work = True

    def after_step(self, *, last: bool) -> bool:
        """Saves if a checkpoint is due, and returns whether it was. Stops if any rank has been told to."""
        steps = self._job.spec.checkpoint.every_steps
        votes = self._coordinator.is_told_to_stop(), self._is_late(), self._is_in_flight
        told_to_stop, late, is_in_flight = self._device.on_any_rank(*votes)
        if told_to_stop:
            self.stop()
        # One that is due by the clock can as well be of a later step, so training does not wait for it.
        if is_due := bool(last or (late and not is_in_flight) or (steps and self._state.step % steps == 0)):
            if is_in_flight and not last:
                self.wait()
                # A stop that came during that wait must not have to wait for another step and its checkpoint.
                if self._device.on_any_rank(self._coordinator.is_told_to_stop())[0]:
                    self.stop()
            self.save(blocking=last)
        return is_due

    def interrupt_if_stopped(self) -> None:
        """Raises `Interrupted` on a request to stop while a step may be unsaved.

        An evaluation may take longer than a pod has left.
        """
        if self._state.step > self._settled_step and self._device.on_any_rank(self._coordinator.is_told_to_stop())[0]:
            raise Interrupted

    def paced(self, what: str, chunks: list[list[int]]) -> Iterator[list[int]]:
        """The `Pace` of the passes between two steps."""
        for chunk in self._progress.scoring(what, chunks):
            self.interrupt_if_stopped()
            yield chunk
