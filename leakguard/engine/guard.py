"""One guarded run: measure, suspect, diagnose, act. Integrations tell it when batches begin and end."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from leakguard.config import Config
from leakguard.engine import out_of_memory as autopsy
from leakguard.engine import ranks
from leakguard.engine.announce import Announcer
from leakguard.engine.investigation import Investigation
from leakguard.engine.monitor import MAIN, Monitor
from leakguard.engine.respond import Responder
from leakguard.errors import LeakError
from leakguard.fuse import Fuse
from leakguard.inspect.heap.roots import Named
from leakguard.model.evidence import Lead
from leakguard.model.finding import Finding
from leakguard.model.sample import Sample
from leakguard.probes import backward
from leakguard.probes.clock import NEVER, Clock
from leakguard.probes.device import is_out_of_memory
from leakguard.report.outputs import Destination, Outputs
from leakguard.report.snapshot import Snapshots

_LEAST_LOOK_GAP, _MOST_LOOK_GAP = 8, 128


@dataclass(frozen=True)
class Setting:
    """What an integration knows about the run."""

    destination: Callable[[], Destination] = Destination
    named: Named = dict
    phase: str = "train"
    first_step: int = 0
    can_end: Callable[[], bool] = lambda: True
    """Whether the run is at a point where every rank can stop and save."""
    checkpoint_bytes: Callable[[], float] = float
    """The host memory that it takes to save."""


class Guard:
    """Only `LeakError`, and a `LeakWarning` that the user has made an error, ever leave its methods."""

    def __init__(self, config: Config, book: dict[str, Finding], setting: Setting) -> None:
        self.config, self.clock = config, Clock()
        self.closed = False
        self.failed = False
        """Once closed: whether it had turned itself, or its diagnosis, off."""
        self._setting = setting
        self._outputs = Outputs()
        self._monitor = Monitor(config, self.clock)
        self._investigation = Investigation(setting.named, self.clock, self._monitor.sampler, self._monitor.own_memory)
        self._announcer = Announcer(config, book, self._outputs, self.clock)
        self._responder = Responder(
            config, self._announcer, self._investigation, self._monitor.sampler, setting.checkpoint_bytes
        )
        self._responder.first_step = setting.first_step
        self._snapshots = Snapshots(config.oom_snapshot) if config.oom_snapshot else None
        self._whole, self._diagnosis = Fuse("the guard"), Fuse("diagnosis")
        self._snapshot_fuse = Fuse("the CUDA snapshot")
        self._leads: list[Lead] = []
        self._next_look = config.warmup_steps + 2 * _LEAST_LOOK_GAP
        self._onset = autopsy.Onset(until=self._next_look)
        self._drawn_at = self._next_work = 0
        self._side_sample: Sample = {}
        self._whole(self._connect)

    @property
    def should_stop(self) -> bool:
        return self._announcer.ending == "stop"

    @property
    def ranks_agree(self) -> bool:
        return self._announcer.unanimous

    def listen(self) -> None:
        """Start seeing backward passes."""
        self._whole(backward.listen, self._monitor)

    def unlisten(self) -> None:
        backward.unlisten(self._monitor)

    def batch_begins(self) -> None:
        if (parts := self._monitor.parts) is not None:
            parts.end("rest")

    def step(self, axis: int | None = None, draws_next: bool = False) -> bool:
        """A batch has ended. `axis` is where to draw it, if it is to be drawn. Returns `should_stop`."""
        clock = self.clock
        clock.tick()
        # A training step leaves the processor's caches cold, so every call saved here counts.
        is_idle = axis is None and clock.step < self._next_work and time.perf_counter() < self._outputs.record_due
        if is_idle and not (draws_next and clock.step >= self._monitor.parts_due):
            return False
        self._next_work = 0
        self._whole(self._step, axis, draws_next)
        self._raise_if_agreed()
        return self.should_stop

    def side_phase_begins(self) -> None:
        """Validation within a fit, or the work at an epoch's end."""
        self.clock.catch_up()
        self._monitor.parts, self._monitor.attentive, self._next_work = None, True, 0
        self._diagnosis(self._investigation.retrace)

    def side_step(self, phase: str) -> None:
        self._next_work = 0
        self._whole(self._side_step, phase)
        self._raise_if_agreed()

    def side_phase_ends(self, phase: str, axis: int) -> None:
        sample, self._side_sample = self._side_sample, {}
        if sample:
            self._whole(self._outputs.draw, sample, axis, f"leakguard/{phase}")

    def finish(self, axis: int | None = None) -> LeakError | None:
        """The run has ended normally. Returns the error to raise, if there is one."""
        if self.closed:
            return None
        end = "stopped by LeakGuard" if self.should_stop else "finished"
        try:
            self._whole(self._finish, axis)
            self._announcer.finish()
        except BaseException as error:
            self.abort(error)
            raise
        self._close("ended by LeakError" if self._announcer.ending == "raise" else end)
        return self._error()

    def abort(self, error: BaseException) -> None:
        """The run is dying of `error`, which must get through whatever happens here."""
        try:
            if not self.closed and is_out_of_memory(error):
                self._investigation.close()
                Fuse("the out-of-memory report")(self._report_out_of_memory, error)
        finally:
            self.withdraw(f"ended by {type(error).__name__}")

    def withdraw(self, why: str) -> None:
        """End with no last look, and wait for no other rank."""
        if not self.closed:
            try:
                self._announcer.abort()
            finally:
                self._close(why)

    @property
    def _is_busy(self) -> bool:
        return self._investigation.is_open or self._responder.is_waiting or bool(self._announcer.findings)

    def _step(self, axis: int | None, draws_next: bool) -> None:
        clock, monitor, outputs = self.clock, self._monitor, self._outputs
        clock.catch_up()
        step = clock.step
        if step == 1 or step % self.config.sync_every == 0:
            self._keep_in_touch()
        draws = axis is not None and outputs.draws
        keeps = draws or clock.now >= outputs.record_due
        _, crossings = monitor.sample(MAIN, keeps)
        if step == self._onset.due:
            self._onset.add(monitor.sampler.level_reader())
        if keeps:
            self._publish(axis)
        for crossing in crossings:
            self._responder.crossed(crossing, step)
        if monitor.sampler.ageing < 1:
            self._next_look = min(self._next_look, step + self._look_gap())
        if self._announcer.ending is None:
            if monitor.surged or self._responder.is_waiting or step >= min(self._next_look, self._investigation.due):
                self._look()
            if step >= self._responder.treatment_due:
                self._responder.treat(step)
            self._settle()
        if (tracing := self._investigation.is_tracing) or (draws_next and outputs.draws):
            monitor.measure_parts(in_any_case=tracing)
        clock.exact, self._next_work = self._is_busy, self._next_due()

    def _look_gap(self) -> int:
        """Growth that begins late is looked at as often as in a young run."""
        age = int(self.clock.step * min(1, self._monitor.sampler.ageing))
        return max(_LEAST_LOOK_GAP, min(age // 6, _MOST_LOOK_GAP))

    def _next_due(self) -> int:
        """The first step at which more than counting may be needed."""
        announcer, responder, step = self._announcer, self._responder, self.clock.step
        look = self._next_look if self._is_busy else NEVER  # else it has nothing new to see before the next sample
        dues = self._monitor.plan(), self._onset.due, look, self._investigation.due, responder.treatment_due
        if announcer.wants_to_end or announcer.ending or responder.is_waiting:
            return 0
        every = self.config.sync_every
        if announcer.peers is None and step > 5 * every:  # a process group seldom starts this late
            every *= 32
        return min(*dues, (step // every + 1) * every)

    def _side_step(self, phase: str) -> None:
        sample, crossings = self._monitor.sample(phase, self._outputs.draws and not self._side_sample)
        self._side_sample.update(sample)
        if self._investigation.is_tracing:
            self._diagnosis(self._investigation.side_step)
        for crossing in crossings:
            self._responder.crossed(crossing, self.clock.step - _LEAST_LOOK_GAP)  # no main step may come in time
        if crossings and self._announcer.ending is None:
            self._look()
            self._settle()

    def _publish(self, axis: int | None, last: bool = False) -> None:
        """A signal that is dear to read is drawn at its latest value."""
        sample = dict(self._monitor.latest)
        if (freed := self._responder.freed_bytes) is not None:
            sample["mitigation_freed"] = freed
        if axis is not None:
            self._outputs.draw(sample, axis)
            self._drawn_at = self.clock.step
        self._outputs.keep(sample, self._setting.first_step + self.clock.step, self.clock.now, last)

    def _look(self, closing: bool = False) -> None:
        started, step = time.perf_counter(), self.clock.step
        investigation, responder = self._investigation, self._responder
        now = self._monitor.situation(closing, in_any_case=(busy := self._is_busy))
        self._next_look = step + self._look_gap()
        if not (now.trends or busy or now.stair >= 0):
            return
        investigation.clues.parts = self._monitor.latest
        leads = self._diagnosis(investigation.advance, now)
        if self._diagnosis.blown:
            investigation.close()
        self._leads = self._leads if leads is None else leads
        responder.consider(self._leads, now, are_fresh=leads is not None)
        self._next_look = min(self._next_look, responder.look_due)
        self.clock.discount(time.perf_counter() - started)

    def _connect(self) -> None:
        announcer = self._announcer
        announcer.peers = announcer.fuse(ranks.connect, self.config.sync_every)
        self._responder.rank = ranks.own_rank()
        if self._snapshots is not None:
            self._snapshot_fuse(self._snapshots.begin)
        if announcer.peers is not None and announcer.peers.rank == 0:
            to = self._setting.destination()
            announcer.fuse(announcer.peers.share, "folder", [to.folder, to.dashboard])

    def _keep_in_touch(self) -> None:
        if self._announcer.peers is None:
            self._connect()
        elif self._snapshots is not None:
            self._snapshot_fuse(self._snapshots.begin)
        if not self._outputs.is_open:
            self._open_outputs()
        if self.clock.step % self.config.sync_every == 0:
            self._announcer.look()

    def _open_outputs(self) -> None:
        """A rank with no folder of its own writes beside rank 0."""
        to, peers, rank = self._setting.destination(), self._announcer.peers, self._responder.rank
        if peers is not None and rank and to.folder is None and not to.boards:
            shared = self._announcer.fuse(peers.shared, "folder")
            if isinstance(shared, list):
                to = Destination(shared[0], dashboard=shared[1])
            elif self.clock.step < 5 * self.config.sync_every:
                return
        self._outputs.open(to, rank, self.config, self._setting.phase)

    def _settle(self) -> None:
        announcer = self._announcer
        if announcer.wants_to_end and (announcer.raises_alone or self._setting.can_end()):
            announcer.settle()

    def _finish(self, axis: int | None) -> None:
        self.clock.catch_up()
        if self.clock.step > self._drawn_at and self._outputs.draws:
            self._publish(axis, last=True)
        if self.clock.step and self._announcer.ending is None:
            self._look(closing=True)

    def _report_out_of_memory(self, error: BaseException) -> None:
        self.clock.catch_up()
        monitor, rank = self._monitor, self._responder.rank
        step = self._setting.first_step + self.clock.step
        now, sample = monitor.situation(in_any_case=True), monitor.sampler.device.read() | monitor.sampler.heap.read()
        holders = autopsy.holders(error, self._investigation.searcher)
        leaks = self._announcer.findings or [lead.finding for lead in self._leads]
        finding = replace(
            autopsy.explain(error, now, self._onset, sample, leaks, holders), step=step, rank=rank, ranks=(rank,)
        )
        if self._snapshots is not None and (path := self._snapshot_fuse(self._snapshots.dump, rank, step)):
            finding = replace(finding, notes=(*finding.notes, f"open {path} at pytorch.org/memory_viz"))
        if not self._outputs.is_open:
            self._open_outputs()
        self._announcer.last_words(finding)

    def _error(self) -> LeakError | None:
        return LeakError(self._announcer.findings) if self._announcer.ending == "raise" else None

    def _raise_if_agreed(self) -> None:
        if self._announcer.ending == "raise" and not self.closed:
            self._close("ended by LeakError")
            raise LeakError(self._announcer.findings)

    def _close(self, end: str) -> None:
        self.failed = self._whole.blown or self._diagnosis.blown
        self.closed = self._whole.blown = self._diagnosis.blown = True
        self._next_work = 0
        self.unlisten()
        self._announcer.close()
        self._investigation.close()
        self._monitor.sampler.close()
        if self._snapshots is not None:
            self._snapshot_fuse(self._snapshots.close)
        self._outputs.close(end)
