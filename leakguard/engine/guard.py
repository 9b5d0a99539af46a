"""One guarded run. Integrations tell it when batches begin and end, and it applies the verdicts."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from leakguard.config import Config
from leakguard.engine import ranks
from leakguard.engine.announce import Announcer
from leakguard.engine.investigation import Investigation
from leakguard.engine.monitor import Monitor
from leakguard.engine.respond import Responder
from leakguard.engine.scheduler import Budget, Scheduler
from leakguard.errors import LeakError
from leakguard.fuse import Fuse
from leakguard.inspect import failure
from leakguard.inspect.heap.roots import Named
from leakguard.inspect.quiet import unprofiled
from leakguard.judge import out_of_memory
from leakguard.judge.policy import POLICY, Policy
from leakguard.judge.run import Run
from leakguard.judge.verdicts import Judgement
from leakguard.model.finding import Finding
from leakguard.model.sample import Sample
from leakguard.probes import backward
from leakguard.probes.clock import Clock
from leakguard.probes.device import is_out_of_memory
from leakguard.report.evidence import EvidenceWriter
from leakguard.report.outputs import Destination, Outputs
from leakguard.report.snapshot import Snapshots

_PATIENT_SYNCS = 5  # A process group, or rank 0's folder, seldom comes later than this many looks.
_LONE_SYNC_FACTOR = 32


@dataclass(frozen=True)
class RunInfo:
    """What an integration knows about the run."""

    destination: Callable[[], Destination] = Destination
    named: Named = dict
    phase: str = "train"
    first_step: int = 0
    can_end: Callable[[], bool] = lambda: True  # It tells whether every rank can stop and save at this point.
    checkpoint_bytes: Callable[[], float] = float  # It gives the host memory that it takes to save.
    policy: Policy = POLICY
    budget: Budget = Budget()  # noqa: RUF009  (it is frozen)


class Guard:
    """Only `LeakError`, and what the user's own signal handlers and warning filters raise, ever leave its methods.

    Any thread may call it. One that finds it busy has its step counted later, and never waits.
    """

    def __init__(self, config: Config, findings: dict[str, Finding], info: RunInfo) -> None:
        self.config, self.clock, self._info = config, Clock(), info
        self.attentive = True
        self.failed = False  # Once it is closed, this tells whether it had turned itself, or its diagnosis, off.
        self._scheduler = scheduler = Scheduler(self.clock, info.budget)
        self._outputs, self._monitor = Outputs(), Monitor(config, scheduler)
        self._investigation = Investigation(info.named, self._monitor, scheduler, info.policy, config.warmup_steps)
        self._announcer = Announcer(config, findings, self._outputs, self.clock)
        readers, roots = self._monitor.readers, self._investigation.inspector.roots
        self._responder = Responder(
            config, self._announcer, scheduler, readers, roots, info.checkpoint_bytes, info.first_step
        )
        self._snapshots = Snapshots(config.oom_snapshot) if config.oom_snapshot else None
        self._whole, self._diagnosis, self._snapshot_fuse = map(Fuse, ("the guard", "diagnosis", "the CUDA snapshot"))
        self._lock, self._missed = threading.RLock(), deque[None]()
        self._pid: int | None = os.getpid()
        self._sync, self._drawn_at, self._next_work = scheduler.task(1), 0, 0
        self._side_sample: Sample = {}
        self._whole(self._connect)
        self._whole(backward.listen, self)

    @property
    def closed(self) -> bool:
        """A forked child's copy counts as closed, so that it never acts for its parent."""
        return self._pid != os.getpid()

    @property
    def should_stop(self) -> bool:
        return self._announcer.ending == "stop"

    @property
    def ranks_agree(self) -> bool:
        return self._announcer.unanimous

    def before_backward(self) -> None:
        self._monitor.before_backward()

    def after_backward(self, roots: Sequence[Any], released: bool) -> None:
        self._if_free(self._monitor.after_backward, roots, released)

    def batch_begins(self) -> None:
        if (parts := self._monitor.parts) is not None:
            parts.end("rest")

    def step(self, axis: int | None = None, draws_next: bool = False) -> bool:
        """A batch has ended. `axis` is where to draw it, if it is to be drawn. Returns `should_stop`."""
        if not self._lock.acquire(False):
            self._missed.append(None)
            return self.should_stop
        try:
            clock = self.clock
            clock.tick()
            # A training step leaves the processor's caches cold, so every call saved here counts.
            is_idle = axis is None and clock.step < self._next_work and time.perf_counter() < self._outputs.record_due
            if is_idle and not (draws_next and clock.step >= self._monitor.parts_task.due):
                return False
            self._if_free(self._step, axis, draws_next)
            return self.should_stop
        finally:
            self._lock.release()

    def side_phase_begins(self) -> None:
        """Validation within a fit, or the work at an epoch's end, begins."""
        self._if_free(self._side_phase_begins)

    def side_step(self) -> None:
        self._if_free(self._side_step)

    def side_phase_ends(self, phase: str, axis: int) -> None:
        sample, self._side_sample = self._side_sample, {}
        if sample:
            self._if_free(self._outputs.draw, sample, axis, f"leakguard/{phase}")

    def finish(self, axis: int | None = None) -> LeakError | None:
        """The run has ended normally. Returns the error to raise, if there is one."""
        if self.closed:
            return None
        with self._lock:
            if self.closed:
                return None
            end = "stopped by LeakGuard" if self.should_stop else "finished"
            try:
                unprofiled(self._whole, self._finish, axis)
                self._announcer.finish()
            except BaseException as error:
                self.abort(error)
                raise
            raises = self._announcer.ending == "raise"
            self._close("ended by LeakError" if raises else end)
            return LeakError(self._announcer.findings) if raises else None

    def abort(self, error: BaseException) -> None:
        """The run is dying of `error`, which must get through whatever happens here."""
        try:
            if not self.closed and is_out_of_memory(error):
                with self._lock:
                    unprofiled(Fuse("the out-of-memory report"), self._report_out_of_memory, error)
        finally:
            self.withdraw(f"ended by {type(error).__name__}")

    def withdraw(self, why: str) -> None:
        """End with no last look, and wait for no other rank."""
        if not self.closed:
            with self._lock:
                try:
                    self._announcer.abort()
                finally:
                    self._close(why)

    def _if_free(self, work: Callable[..., None], *args: object) -> None:
        if self.closed or not self._lock.acquire(False):
            return
        try:
            self._next_work = 0
            unprofiled(self._whole, work, *args)
            if self._announcer.ending == "raise" and not self.closed:
                self._close("ended by LeakError")
                raise LeakError(self._announcer.findings)
        finally:
            self._lock.release()

    def _catch_up(self) -> None:
        while self._missed:
            self._missed.pop()
            self.clock.tick()
        self.clock.catch_up()

    def _step(self, axis: int | None, draws_next: bool) -> None:
        clock, monitor, outputs, responder = self.clock, self._monitor, self._outputs, self._responder
        self._catch_up()
        if clock.step >= self._sync.due:
            self._keep_in_touch()
        keeps = (axis is not None and outputs.draws) or clock.now >= outputs.record_due
        for crossing in monitor.sample(keeps):
            responder.crossed(crossing)
        if keeps:
            self._publish(axis)
        if self._announcer.ending is None:
            if responder.is_urgent or clock.step >= responder.look.due or self._investigation.is_due:
                self._look()
            responder.treat()
            self._settle()
        if (tracing := self._investigation.is_tracing) or (draws_next and outputs.draws):
            monitor.measure_parts(in_any_case=tracing)
        monitor.plan()
        self.attentive, clock.exact = monitor.attentive, self._investigation.is_open
        self._next_work = 0 if self._announcer.wants_to_end or self._announcer.ending else self._scheduler.next_due()

    def _side_phase_begins(self) -> None:
        self._catch_up()
        self._monitor.side_phase_begins()
        self.attentive = True
        self._diagnosis(self._investigation.retrace)

    def _side_step(self) -> None:
        sample, crossings = self._monitor.sample_aside(self._outputs.draws and not self._side_sample)
        self._side_sample.update(sample)
        self._diagnosis(self._investigation.side_step)
        for crossing in crossings:
            self._responder.crossed(crossing, can_wait=False)  # No training step may come in time.
        if crossings and self._announcer.ending is None:
            self._look()
            self._settle()

    def _publish(self, axis: int | None, last: bool = False) -> None:
        """A signal that is expensive to read is drawn at its latest value."""
        sample = dict(self._monitor.sampler.latest)
        if (freed := self._responder.freed_bytes) is not None:
            sample["mitigation_freed"] = freed
        if axis is not None:
            self._outputs.draw(sample, axis)
            self._drawn_at = self.clock.step
        self._outputs.keep(sample, self._info.first_step + self.clock.step, self.clock.now, last)

    def _look(self, closing: bool = False) -> None:
        started, investigation, responder = time.perf_counter(), self._investigation, self._responder
        state, judgement = (responder.settled, responder.is_urgent), None
        if closing:
            judgement = self._diagnosis(investigation.conclude, *state)
        else:
            judgement = self._diagnosis(
                investigation.advance, *state, state[1] or self.clock.step >= responder.look.due
            )
        if self._diagnosis.blown:  # Thresholds and the stop are still obeyed.
            investigation.close()
            judgement = Judgement(Run(investigation.evidence()))
        if judgement is not None:
            responder.consider(judgement)
        self.clock.discount(time.perf_counter() - started)

    def _connect(self) -> None:
        announcer = self._announcer
        announcer.peers = announcer.fuse(ranks.connect, self.config.sync_every)
        self._responder.rank = ranks.own_rank()
        if announcer.peers is not None and announcer.peers.rank == 0:
            to = self._info.destination()
            announcer.fuse(announcer.peers.share, "folder", [to.folder, to.dashboard])

    def _keep_in_touch(self) -> None:
        step, every = self.clock.step, self.config.sync_every
        if self._announcer.peers is None:
            self._connect()
        if self._snapshots is not None:
            self._snapshot_fuse(self._snapshots.begin)
        if not self._outputs.is_open:
            self._open_outputs()
        if step >= every:
            self._announcer.look()
        every *= _LONE_SYNC_FACTOR if self._announcer.peers is None and step > _PATIENT_SYNCS * every else 1
        self._sync.due = (step // every + 1) * every

    def _open_outputs(self) -> None:
        """A rank with no folder of its own writes beside rank 0."""
        to, peers, rank = self._info.destination(), self._announcer.peers, self._responder.rank
        if peers is not None and rank and to.folder is None and not to.boards:
            shared = self._announcer.fuse(peers.shared, "folder")
            if isinstance(shared, list):
                to = Destination(shared[0], dashboard=shared[1])
            elif self.clock.step < _PATIENT_SYNCS * self.config.sync_every:
                return
        self._outputs.open(to, rank, self.config, self._info.phase)
        if self.config.save_evidence:
            self._investigation.on_evidence = EvidenceWriter(to.folder, rank).write

    def _settle(self) -> None:
        announcer = self._announcer
        if announcer.wants_to_end and (announcer.raises_alone or self._info.can_end()):
            announcer.settle()

    def _finish(self, axis: int | None) -> None:
        self._catch_up()
        if self._investigation.is_open:
            self._monitor.sampler.refresh_workers()
            self._monitor.sample(False)
        if self.clock.step > self._drawn_at and self._outputs.draws:
            self._publish(axis, last=True)
        if self.clock.step and self._announcer.ending is None:
            self._look(closing=True)

    def _report_out_of_memory(self, error: BaseException) -> None:
        self._investigation.close()
        self._catch_up()
        readers, rank, step = self._monitor.readers, self._responder.rank, self._info.first_step + self.clock.step
        judgement, sample = self._investigation.judge(), readers.device.read() | readers.heap.read()
        failed = failure.describe(error, self._investigation.inspector.roots)
        leaks = self._announcer.findings or [each.candidate.finding for each in judgement.verdicts]
        finding = replace(
            out_of_memory.explain(failed, judgement.run, sample, leaks), step=step, rank=rank, ranks=(rank,)
        )
        if self._snapshots is not None and (path := self._snapshot_fuse(self._snapshots.dump, rank, step)):
            finding = replace(finding, notes=(*finding.notes, f"open {path} at pytorch.org/memory_viz"))
        if not self._outputs.is_open:
            self._open_outputs()
        self._announcer.last_words(finding)

    def _close(self, end: str) -> None:
        if self.closed:
            return
        self.failed, self._pid, self._next_work = self._whole.blown or self._diagnosis.blown, None, 0
        backward.unlisten(self)
        self._investigation.close()
        self._monitor.sampler.close()
        if self._snapshots is not None:
            self._snapshot_fuse(self._snapshots.close)
        self._outputs.close(end)
        self._announcer.close()
