"""An event loop with virtual time, shared by several processes, any of which can die between two steps."""

import asyncio
import contextvars
import heapq

_PROCESS = contextvars.ContextVar("process", default=None)
_OUTSIDE = contextvars.Context()
_STEPS_PER_INSTANT = 200_000


class Broken(AssertionError):
    """A promise does not hold. `kind` says which."""

    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


def check(holds, kind, detail):
    if not holds:
        raise Broken(kind, detail)


class Process:
    """Every callback and task inherits its process from whatever scheduled it."""

    def __init__(self, disk_seconds, crash):
        self.is_alive = True
        self.steps_left = None
        self.crash = crash
        self.disk_seconds = disk_seconds
        self.disk_free_at = 0
        self._context = contextvars.Context()
        self._context.run(_PROCESS.set, self)

    def run(self, call, *arguments):
        return self._context.copy().run(call, *arguments)


def current_process():
    return _PROCESS.get()


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.steps = 0
        self._now = 0.0
        self._steps_before_now = 0
        # Held to the end, or the collector would run a dead process's `finally` blocks.
        self._tasks = []
        self._never_run = []

    def time(self):
        return self._now

    def create_task(self, coro, **options):
        self._tasks.append(super().create_task(coro, **options))
        return self._tasks[-1]

    def outside(self, delay, call, *arguments):
        """For what happens whichever process dies."""
        self.call_later(delay, call, *arguments, context=_OUTSIDE.copy())

    def run_on_disk(self, work):
        """The store's thread. The work lands at one moment and the process learns of it at a later one."""
        process, done = current_process(), self.create_future()
        lands = max(self._now, process.disk_free_at) + process.disk_seconds()
        process.disk_free_at = known = lands + process.disk_seconds()

        def land():
            result = work()
            self.call_at(known, lambda: None if done.done() else done.set_result(result))

        self.call_at(lands, land)
        return done

    def unwind(self):
        """Lets every task end, those of dead processes too."""
        self.set_exception_handler(lambda *_: None)
        self._ready.extend(self._never_run)
        while unfinished := [task for task in self._tasks if not task.done()]:
            for task in unfinished:
                task.cancel()
            self.call_soon(self.stop)
            self._run_once = self._run_all_ready
            self.run_forever()
        self.close()

    def _run_all_ready(self):
        for _ in range(len(self._ready)):
            if not (handle := self._ready.popleft()).cancelled():
                handle._run()

    def _run_once(self):
        ready, timers = self._ready, self._scheduled
        if not ready:
            if timers[0].when() > self._now:
                self._now, self._steps_before_now = timers[0].when(), self.steps
        elif self.steps - self._steps_before_now > _STEPS_PER_INSTANT:
            raise Broken("unrest", "the loop spins without waiting for anything")
        while timers and timers[0]._when <= self._now:
            ready.append(heapq.heappop(timers))
        for _ in range(len(ready)):
            handle = ready.popleft()
            if handle._cancelled:
                continue
            process = handle._context.get(_PROCESS)
            if process is not None:
                if process.steps_left is not None and process.is_alive:
                    process.steps_left -= 1
                    if process.steps_left < 0:
                        process.crash()
                if not process.is_alive:
                    self._never_run.append(handle)
                    continue
            self.steps += 1
            handle._run()
