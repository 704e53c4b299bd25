"""The parts that schedule a cluster, and the order in which they start."""

import gc
import logging
from functools import partial
from pathlib import Path

import msgspec
import yaml
from msgspec.structs import replace

from moorage.engine.engine import Engine
from moorage.framework.registry import Registry
from moorage.framework.settings import Settings, read_settings
from moorage.kube.client import Client, connect
from moorage.kube.credentials import Credentials, load_credentials
from moorage.kube.errors import KubeError
from moorage.kube.informer import failing
from moorage.lifetime import Lifetime
from moorage.live.archiving import Archive, open_history
from moorage.live.collecting import collect_now_and_then
from moorage.live.contact import Contact
from moorage.live.dispatcher import Dispatcher
from moorage.live.driver import Driver
from moorage.live.events import Recorder
from moorage.live.faults import Faults
from moorage.live.leadership import Leadership, lease_name
from moorage.live.metrics import Metrics
from moorage.live.options import Options
from moorage.live.plugin_sets import PluginSets
from moorage.live.recording import Recording
from moorage.live.reload import Reloader
from moorage.live.remembering import Remembering
from moorage.live.shadow import Shadow
from moorage.live.watches import Watches, kinds_needed, unlisted
from moorage.objects.documents import read_file
from moorage.objects.outputs import OutputKind
from moorage.plugins import BUILT_IN
from moorage.web.yunikorn.records import Records

log = logging.getLogger(__name__)


class Scheduler:
    """The parts of a running scheduler. Routes and metrics may read them, but change nothing."""

    driver: Driver
    watches: Watches
    plugin_sets: PluginSets
    reloader: Reloader
    records: Records
    recording: Recording

    def __init__(self, options: Options) -> None:
        self.options = options
        self._config_file = read_file(options.config) if options.config else None
        self._queues_file = read_file(options.queues) if options.queues else None
        self.settings = _settings(options, self._config_file)
        self.names = options.names(self.settings)
        self.credentials = self._load_credentials()
        self.namespace = options.namespace or self.credentials.namespace
        self.database, self._retention = open_history(options)
        self._archive: Archive | None = None
        self.metrics = Metrics()
        self.faults = Faults()
        self.clients: list[Client] = []
        self.leadership: Leadership | None = None
        self.dispatcher: Dispatcher | None = None
        self.shadow: Shadow | None = None
        self._ready = False

    async def build(self, lifetime: Lifetime) -> None:
        """Make all the parts. Nothing is watched or decided until `start`."""
        self._lifetime = lifetime
        lifetime.spawn("garbage collection", collect_now_and_then())
        if self.database is not None:
            lifetime.defer("the history's connections", self.database.close)
        registry = Registry(BUILT_IN, files=self.options.plugin)
        self._reader = await self._connect()
        self._contact = Contact(lifetime, self._reader)
        writer = self._writer = await self._connect_writer()
        self._event_writer = await self._connect_writer()
        self.leadership = await self._prepare_election()
        self.plugin_sets = PluginSets(lifetime.child("plugins"), self.options, registry, writer)
        await self.plugin_sets.start(self.settings)
        self._build_engine(lifetime.child("watches"), self._reader)

    async def start(self) -> None:
        self._lifetime.spawn("engine", self.driver.run())
        leadership = self.leadership
        warm = not self.settings.delay_cache_until_active
        if leadership is not None:
            await leadership.look()
        if leadership is not None and not warm:
            await self._stand_by(leadership)
        await self._follow_cluster(self._reader)
        if leadership is not None and warm:
            await self._stand_by(leadership)
            if not leadership.undisturbed:
                # The old leader's last binds may not have reached our watches yet.
                await self.reloader.catch_up()
                await self.watches.catch_up()
                await self.reloader.settled()
        if self.shadow is not None:
            log.info("shadowing: writing nothing, and reporting at /shadow")
        else:
            self._start_scheduling(self._writer, self._event_writer)
        self._ready = True

    def not_ready(self) -> str | None:
        if self._lifetime.stopping:
            return "stopping"
        if self._ready:
            return None
        if maps := unlisted(self.reloader.maps.informers):
            return f"waiting for the list of {maps}; --no-config-maps does without them"
        lists = self.watches.waiting_for()
        return f"waiting for the list of {lists}" if lists else "reading the cluster"

    def stale(self) -> str | None:
        return failing([*self.watches.informers.values(), *self.reloader.maps.informers])

    def cut_off(self) -> str | None:
        """Like `stale`, but within seconds if it is called that often."""
        return self._contact.problem() or self.stale()

    def _load_credentials(self) -> Credentials:
        path = self.settings.client_connection.kubeconfig
        return load_credentials(Path(path) if path else None, server=self.options.master)

    async def _connect(self, qps: float = 0, burst: int = 0) -> Client:
        client = await connect(self._lifetime, self.credentials, qps=qps, burst=burst)
        self.clients.append(client)
        return client

    async def _connect_writer(self) -> Client:
        limits = self.settings.client_connection
        client = await self._connect(limits.qps, limits.burst or 100)
        client.before_write = self._check_may_write
        return client

    def _check_may_write(self) -> None:
        if self.dispatcher is None:
            raise KubeError("a standby or a shadow writes nothing")
        if self.leadership is not None:
            self.leadership.check()

    async def _prepare_election(self) -> Leadership | None:
        wanted = self.settings.leader_election
        if not wanted.leader_elect or self.options.shadow:
            return None
        wanted = replace(
            wanted,
            resource_namespace=wanted.resource_namespace or self.namespace,
            resource_name=wanted.resource_name or lease_name(self.names[0]),
        )
        leadership = Leadership(
            may_release=lambda: self.dispatcher is None or self.dispatcher.binder.settled
        )
        await leadership.start(self._lifetime, self._load_credentials(), wanted, self.names)
        self.clients.append(leadership.client)
        return leadership

    async def _stand_by(self, leadership: Leadership) -> None:
        def waiting() -> None:
            self._ready = True  # a standby that was not would hold up a rolling update

        await leadership.win(waiting)
        self._ready = False

    def _build_engine(self, watching: Lifetime, reader: Client) -> None:
        options = self.options
        watch_all = options.shadow and not (options.scheduler_name or self.settings.scheduler_names)
        engine = Engine(
            self.plugin_sets.current,
            seed=options.seed,
            take_all=watch_all,
            retells=not options.shadow,
        )
        driver = self.driver = Driver(engine, self.faults)
        if options.shadow:
            self.shadow = Shadow(engine, self.metrics.registry)
            driver.before_apply.append(self.shadow.judge)
        self._remembering = Remembering(
            driver, self.namespace, lease_name(self.names[0]), optional=not options.config_maps
        )
        self.records = Records(engine)
        driver.after_change.append(self.records.changed)
        driver.after_step.append(self.metrics.decided)
        recording = self.recording = Recording(engine.view, driver.now())
        driver.after_change.append(recording.changed)
        driver.after_step.append(recording.decided)
        driver.after_failure.append(recording.failed)
        if self.database is not None and not options.shadow:
            name = self.names[0]
            self._archive = Archive(self.database, recording, driver, name, self._retention)
            self.metrics.registry.register(self._archive)
        self.watches = Watches(
            watching,
            reader,
            lambda obj: driver.post(obj, driver.apply, obj),
            lambda obj: driver.post(obj, driver.delete, obj),
            self.faults,
        )
        self.reloader = Reloader(options, driver, self.watches, self.plugin_sets, self.namespace)
        self.reloader.after_edit.append(self.metrics.reloaded)

    async def _follow_cluster(self, reader: Client) -> None:
        log.info("reading the cluster at %s", self.credentials.server)
        first_run = self.leadership is None or self.leadership.election.is_new
        await self.reloader.load_queues(
            self._lifetime, reader, self._queues_file, first_run=first_run
        )
        await self._remembering.load(reader)
        engine = self.driver.engine
        kinds = kinds_needed(engine.kinds, engine.profiles)
        # Under queues the order counts: an application's oldest pod chooses its queue.
        await self.watches.add(kinds, bound_early=engine.queues is None)
        await self.driver.caught_up()
        gc.freeze()
        self.reloader.start(self._lifetime, self._config_file, self._queues_file)

    def _start_scheduling(self, writer: Client, event_writer: Client) -> None:
        recorder = Recorder(event_writer)
        recorder.start(self._lifetime)
        self.faults.record_with(partial(recorder.record, self.names[0]))
        self.dispatcher = Dispatcher(
            self.driver, self.watches, writer, recorder, self.metrics, self.names[0]
        )
        self.plugin_sets.in_use = self.dispatcher.uses
        self._lifetime.spawn("copy of the queues", self.reloader.maps.keep_copy(writer))
        self._remembering.start(self._lifetime, writer)
        if self._archive is not None:
            self._archive.start(self._lifetime)
        self.dispatcher.start(self._lifetime)
        queues = "with queues" if self.reloader.queues is not None else "by priority"
        log.info("scheduling pods named for %s, %s", ", ".join(self.names), queues)


def write_settings(options: Options, path: Path) -> None:
    """Write the configuration that the file and the flags give together."""
    settings = _settings(options, read_file(options.config) if options.config else None)
    document = {"apiVersion": settings.api_version, "kind": settings.kind}
    text = yaml.safe_dump(document | msgspec.to_builtins(settings), sort_keys=False)
    mark = rb"\AapiVersion: \S+\nkind: KubeSchedulerConfiguration\n"
    output = OutputKind("--write-config-to", "a configuration", mark, private=True)
    output.check(path, [options.config])
    with output.open(path) as stream:
        stream.write(text.encode())


def _settings(options: Options, file: bytes | None) -> Settings:
    return options.override(
        Settings() if file is None else read_settings(file, str(options.config))
    )
