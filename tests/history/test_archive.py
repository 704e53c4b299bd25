"""What the scheduler hands to the database, when that cannot keep up."""

import threading
import time

from moorage.engine.engine import Engine
from moorage.history.database import Database
from moorage.history.questions import ask_history
from moorage.lifetime import Lifetime
from moorage.live import archiving
from moorage.live.driver import Driver
from moorage.live.faults import Faults
from moorage.live.recording import Recording
from tests.support.builders import node, pod
from tests.support.sandbox import eventually
from tests.support.world import profiles


def parts(tmp_path):
    driver = Driver(Engine(profiles(), take_all=True), Faults())
    recording = Recording(driver.engine.view, driver.now())
    driver.after_change.append(recording.changed)
    database = Database(f"sqlite:///{tmp_path}/history.db", creates=True)
    archive = archiving.Archive(database, recording, driver, "moorage", retention=0)
    return driver, database, archive


async def test_a_write_that_hangs_is_given_up_and_holds_up_no_stop(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(archiving, "_WRITE_SECONDS", 0.05)
    monkeypatch.setattr(archiving, "_STUCK_SECONDS", 0.01)
    monkeypatch.setattr(archiving, "_PAUSE_SECONDS", 0.01)
    (driver, database, archive), released, writes = parts(tmp_path), threading.Event(), []
    database.write = lambda *args: writes.append(args) or released.wait(60)
    async with Lifetime() as lifetime:
        lifetime.defer("the database", released.set)
        lifetime.spawn("engine", driver.run())
        await driver.ask(lambda: [driver.apply(each) for each in (node("n"), pod("p", on="n"))])
        archive.start(lifetime)
        await eventually(lambda: len(writes) > 1)
        assert await lifetime.stop() == []
    assert "no answer within" in caplog.text and "1 records are unwritten" in caplog.text


async def test_a_full_backlog_drops_the_oldest_and_leaves_no_pod_running(tmp_path, monkeypatch):
    monkeypatch.setattr(archiving, "MOST_ENDED_UNWRITTEN", 2)
    driver, database, archive = parts(tmp_path)
    pods = [pod(f"p{index}", on="n") for index in range(5)]

    def states():
        return [job.state for job in ask_history({}, time.time())(database).jobs]

    async with Lifetime() as lifetime:
        lifetime.spawn("engine", driver.run())
        await driver.ask(lambda: [driver.apply(each) for each in (node("n", cpu=8), *pods)])
        database.write("moorage", [], None)
        archive.start(lifetime)
        await eventually(lambda: states() == ["running"] * 5)
        await driver.ask(lambda: [driver.delete(each) for each in pods])
        await eventually(lambda: states() == ["deleted"] * 5)
    figures = {family.samples[0].name: family.samples[0].value for family in archive.collect()}
    assert figures == {
        "moorage_history_up": 1,
        "moorage_history_backlog": 0,
        "moorage_history_dropped_total": 3,
    }
