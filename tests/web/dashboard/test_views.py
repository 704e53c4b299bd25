"""What each view says of a full cluster, and that it is true."""

import pytest
import pytest_asyncio
from playwright.async_api import expect

from moorage.objects.kinds import Namespace
from moorage.objects.windows import FROM, UNTIL
from tests.support.browser import lists, open_tab, search, sees
from tests.support.builders import GPU, in_queue, make, members, node, pod, pod_group, queues, stamp
from tests.support.readers import RecordedWorld, by, serving

pytestmark = pytest.mark.asyncio(loop_scope="session")

HOSTNAME = "kubernetes.io/hostname"
LONG = "resnet-on-the-whole-of-imagenet-with-mixed-precision-and-a-cosine-schedule-" * 2
INKS = """canvas => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return new Set(new Uint32Array(data.buffer)).size;
}"""


def machine(name, **more):
    return node(name, 8, gpu=4, labels={HOSTNAME: name, "pool": "gpus"}, **more)


def gang(name, size, queue, user, limit, **more):
    more |= {"annotations": by(user), "activeDeadlineSeconds": limit}
    return [pod_group(name, size), *members(name, size, in_queue(queue, name), gpu=4, **more)]


def full_cluster():
    """It is 22:13:30. Four good nodes are full until 23:13 and 00:13, and three gangs wait."""
    serviced = machine("n4")
    serviced.metadata.annotations.update({FROM: stamp(36000), UNTIL: stamp(39600)})
    broken = machine("n5", taints=[{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}])
    quota = {"guaranteed": {GPU: 4, "vcore": 4}, "max": {"vcore": 4}}
    owner = {"ownerReferences": [{"kind": "Job", "name": "nightly", "controller": True}]}
    return RecordedWorld(
        *(machine("n1"), machine("n10"), machine("n3"), serviced, broken),
        make(Namespace, "default"),
        *gang("train-1", 2, "a", "sue", 3600, on=["n1", "n3"]),
        *gang("train-10", 2, "a", "sue", 7200, on=["n10", "n4"]),
        *gang("wide", 4, "b", "bob", 600, at=1, preemptionPolicy="Never"),
        *gang("later", 2, "b", "bob", 7200, at=2, preemptionPolicy="Never"),
        *gang("vast", 9, "b", "bob", 600, at=3),
        pod("mixed-big", 9, labels=in_queue("c", "mixed"), at=4, meta=owner),
        pod("mixed-picky", labels=in_queue("c", "mixed"), at=4, nodeSelector={"disk": "ssd"}),
        *(pod(f"s{n}", labels=in_queue("c", f"{LONG}seed{n}"), on="n1") for n in (1, 2)),
        pod("typo", schedulerName="morage"),
        queues=queues({"name": "a", "resources": quota}, {"name": "b"}, {"name": "c"}),
        take_all=False,
    ).run()


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def url():
    async with serving(full_cluster()) as site:
        yield site.url


async def test_the_line_has_turns_expected_starts_and_outlooks(page, url):
    await page.goto(f"{url}/#view=waiting&q=bob")
    await sees(page, '#waiting tr[data-key="default/wide"]', "Reserved", "in 1h 59m 15 Nov 00:13")
    await sees(page, '#waiting tr[data-key="default/later"]', "in 2h 9m 15 Nov 00:23")
    await lists(page, "#waiting", "default/wide", "default/later", "default/vast")
    await sees(page, "#waiting .head", "3 jobs · 15 pods · 60 GPU")
    await page.get_by_role("link", name="Never").click()
    await lists(page, "#waiting", "default/vast")


async def test_the_timeline_has_running_and_booked_work_and_windows(page, url):
    await page.goto(f"{url}/#view=timeline&range=1d")
    names = ("train-1", "train-10", "wide", "later")
    await lists(page, "#timeline", *(f"default/{name}" for name in names))
    bars = {name: page.locator(f'.lane[data-key="default/{name}"] i').last for name in names}
    await expect(bars["train-1"]).to_have_attribute(
        "title", "Running since 22:13:20, until 23:13:20"
    )
    assert "booked" in await bars["wide"].get_attribute("class")
    ran, booked = [await bars[name].bounding_box() for name in ("train-10", "wide")]
    assert booked["x"] == pytest.approx(ran["x"] + ran["width"], abs=1)
    await sees(page, "#timeline", "Down n4", "1 waiting job with no expected start")
    said = await page.locator(".columns i").evaluate_all("all => all.map((each) => each.title)")
    assert said[0].endswith("16 GPU\nroot.a: 16 GPU") and said[7].endswith("\nroot.a: 8 GPU")


async def test_the_overview_has_borrowing_reserved_room_and_a_node_that_is_not_ready(page, url):
    await page.goto(url)
    await sees(page, '.queue[data-key="root.a"]', "16 of 20 GPU12 borrowed", "4 of 4 CPU")
    await sees(page, ".tile", "16 of 20 GPU · 0 free")
    await sees(page, "#nodes-foot", "0 idle", "4 reserved", "1 not ready")
    await page.goto(f"{url}/#node=n5")
    await sees(page, "#drawer .head", "Not ready")
    await page.goto(f"{url}/#node=n3")
    await sees(page, "#drawer", "Room that comes free here is kept for default/wide")


async def test_the_map_lights_exact_matches(page, url):
    async def lit():
        await page.locator("#map").focus()
        names = []
        for key in ("Home", *["ArrowRight"] * 4):
            await page.keyboard.press(key)
            names.append((await page.locator("#readout").text_content()).partition(",")[0])
        return sorted(set(names))

    await page.goto(f"{url}/#view=jobs&job=default/train-1")
    await page.get_by_role("link", name="Show on the map").click()
    await sees(page, "#nodes-head", "2 of 5 match")
    assert await lit() == ["n1", "n3"]
    await page.get_by_role("link", name="Show 1 more job").click()
    await sees(page, "#nodes-head", "4 of 5 match")
    everything = ["n1", "n10", "n3", "n4", "n5"]
    for text, nodes in {"n1": ["n1"], f"{HOSTNAME}=n1": ["n1"], "pool=gpus": everything}.items():
        await search(page, text)
        assert await lit() == nodes, text
    await search(page, "n3 sue")
    await open_tab(page, "Jobs")
    await lists(page, "#jobs", "default/train-1")


async def test_a_job_is_found_by_its_pods_and_their_owner_whoever_is_to_schedule_it(page, url):
    await page.goto(f"{url}/#view=waiting")
    await sees(page, "#waiting .head", "4 jobs")
    for text in ("mixed-picky", "default/mixed-big", "default/mixed-p", "nightly", "NIGHT"):
        await search(page, text)
        await lists(page, "#waiting", "default/mixed")
    await search(page, "typo")
    await sees(page, "#waiting tbody", "default/typo", "its schedulerName is morage")


async def test_a_remedy_says_which_of_a_jobs_pods_it_starts(page, url):
    await page.goto(f"{url}/#job=default/mixed")
    big, picky = (f'.why[data-key="default/mixed-{name}"] .remedy' for name in ("big", "picky"))
    await sees(page, big, "request at most", "starts only default/mixed-big")
    await sees(page, picky, "disk", "starts only default/mixed-picky")


async def test_long_names_keep_their_ends(page, url):
    await page.goto(f"{url}/#view=jobs&q=resnet&sort=job")
    for number in (1, 2):
        cell = page.locator("#jobs td.title").nth(number - 1)
        end = cell.locator(".name > :last-child")
        await expect(end).to_contain_text(f"seed{number}")
        inner, outer = await end.bounding_box(), await cell.bounding_box()
        assert inner["x"] + inner["width"] <= outer["x"] + outer["width"] < 700


async def test_a_standby_says_that_it_does_not_know_of_preemptions(page):
    async with serving(RecordedWorld(node("n1"))) as site:
        site.scheduler.dispatcher = None
        await page.goto(site.url)
        await sees(page, "#latest", "it does not know who was preempted")
        await sees(page, "#tiles", "a standby does not know")


async def test_a_parked_jobs_cause_is_that_of_now(page):
    world = RecordedWorld(node("n1", 4), pod("hog", 4, on="n1"), pod("p", 2, memory="10Gi")).run()
    world.add(pod("other", None, memory="10Gi", on="n1")).run()
    assert "memory" not in world.why("p")
    async with serving(world) as site:
        await page.goto(f"{site.url}/#view=waiting")
        await sees(page, "#waiting tbody", "Insufficient memory")


async def test_an_eviction_is_in_the_victims_story_and_usage_and_can_be_found(page):
    guaranteed = {"name": "c", "resources": {"guaranteed": {GPU: 8}}}
    world = RecordedWorld(
        machine("n1"), machine("n2"), queues=queues({"name": "a"}, {"name": "b"}, guaranteed)
    )
    async with serving(world) as site:
        world.add(*gang("one", 1, "a", "sue", 9000), *gang("two", 1, "b", "bob", 9000)).run(570)
        world.add(*gang("taker", 2, "c", "cy", 9000, at=580)).run()
        await page.goto(f"{site.url}/#job=default/one")
        await sees(page, ".story", "22:23:30Expected to be preempted")
        world.run(30)
        world.finish("one-0", "two-0").run(600)

        await page.goto(f"{site.url}/#view=preemptions")
        await expect(page.locator("#preemptions li")).to_have_count(2)
        for text in ("one", "sue", "root.a", "one-0"):
            await search(page, text)
            await lists(page, "#preemptions", "default/one")
        await page.locator("#preemptions [data-row]").click()
        await sees(page, "#drawer .head", "Evicted")
        await expect(page.locator(".story li b")).to_have_text(
            ["Submitted", "Started", "Lost 1 pod"]
        )
        await page.locator(".story").get_by_role("link", name="default/taker").click()
        await sees(page, ".story", "Started 2 pods on n1, n2, after waiting", "Expected to end")

        await page.goto(f"{site.url}/#view=jobs&show=ended&sort=job")
        await lists(page, "#jobs", "default/one", "default/two")
        await open_tab(page, "Usage")
        await sees(page, "#usage tbody", "root.c1.3350%", "root.a0.6725%")
        await sees(page, "#usage .segments:last-child [aria-current]", "1h")
        await page.locator("#usage .segments a", has_text="User").click()
        await lists(page, "#usage", "cy", "bob", "sue")


async def test_all_that_it_says_of_ten_thousand_jobs_is_true(page):
    nodes = (node(f"n-{n}", gpu=8, labels={"zone": f"z{n % 3}"}) for n in range(5000))
    # The oldest hold the GPUs, so a list of the newest would miss them.
    pods = (pod(f"p-{n}", gpu=max(3 - n, 0), on=f"n-{n // 2}", at=n) for n in range(10_000))
    world = RecordedWorld(*nodes, *pods, now=10_000).add(pod("large", 5, at=10_000))
    async with serving(world) as site:
        await page.goto(f"{site.url}/#group=zone")
        await sees(page, "#nodes-head", "5,000")
        canvas = page.locator("#map")
        assert (await canvas.bounding_box())["height"] <= 400 and await canvas.evaluate(INKS) > 5
        await canvas.hover(position={"x": 6, "y": 28})
        await expect(page.locator("#tip b")).to_have_text("n-0")

        await open_tab(page, "Jobs")
        await sees(page, "#jobs .head", "10,001 jobs · using 6 GPU, 10,000 CPU · waiting for 5 CPU")
        await page.locator("th a", has_text="GPU").click()
        await sees(page, "#jobs [data-row]", "default/p-0")
        assert await page.locator("*").count() < 2000
        await search(page, "p-99*")
        await sees(page, "#jobs .head", "111 jobs · using 111 CPU")
        await page.goto(f"{site.url}/#job=default/p-1")
        await sees(page, "#drawer .head", "p-1Running")
        await page.goto(f"{site.url}/#job=default/large")  # which a fork explains
        await sees(page, "#drawer .remedy", "request at most 2 cpu")
        assert (await site.ask("/moorage/dashboard/why?pod=default/p-1")).status == 404
