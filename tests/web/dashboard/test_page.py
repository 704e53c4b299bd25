"""The page as a whole: following a cluster, its address, its keys, and what it makes of text."""

import asyncio
import sys
from importlib.resources import files

import pytest
from playwright.async_api import expect

from tests.support.browser import lists, open_tab, search, sees
from tests.support.builders import node, pod
from tests.support.manifests import write
from tests.support.readers import USER, by, reclaim, serving, two_teams

pytestmark = pytest.mark.asyncio(loop_scope="session")

MARKUP = '</script><!--<img src=x onerror="alert(1)"><b id=injected>&q=#\u202e'
SHOWN = MARKUP.replace("\u202e", "\\u202e")
APP_ID = "yunikorn.apache.org/app-id"
ZONE = "topology.kubernetes.io/zone"
EXAMPLE = files("moorage") / "examples/cluster.yaml"


async def plan(*arguments):
    command = [sys.executable, "-m", "moorage", "plan", *map(str, arguments)]
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
    output, errors = await process.communicate()
    return process.returncode, (errors if process.returncode else output).decode()


async def test_it_shows_the_cluster_and_follows_it(page):
    world = two_teams()
    async with serving(world) as site:
        await page.goto(site.url)
        await sees(page, ".tile", "88%7 of 8 GPU · 1 free")
        queue = page.locator('.queue[data-key="root.a"]')
        await expect(queue).to_contain_text("7 of 8 GPU5 borrowed · 2 pending")
        assert await queue.locator(".on-loan").get_attribute("style") == "--size: 62.50%;"
        await sees(page, "#next", "default/tune2 GPUunknownNot yet over quota")
        await sees(page, "#nodes-foot", "1 cordoned")

        await queue.get_by_role("link").focus()
        for observer in reclaim(world).reloader.after_edit:
            observer("queues", "line 3: no such key")
        await sees(page, "#latest", "default/train gave way to default/serve")
        await sees(page, ".banner", "line 3: no such key")
        await sees(page, "#configuration", "Refused an edit of --queues")
        await expect(queue.get_by_role("link")).to_be_focused()
    await sees(page, "#status", "Unreachable")
    await sees(page, ".banner", "This is not up to date")
    assert all(url.startswith(site.url) for url in page.requests)


async def test_a_cluster_at_rest_is_asked_only_for_its_pulse(page):
    async with serving(two_teams()) as site:
        await page.goto(site.url)
        await sees(page, "#next", "unknown")
        page.requests.clear()
        site.scheduler.driver.now = lambda: site.scheduler.driver.engine.now + 30
        for _ in range(2):
            await page.wait_for_event("request")
        assert set(page.requests) == {f"{site.url}/moorage/dashboard/pulse?"}


async def test_the_address_holds_the_view_for_reload_back_and_sharing(page):
    async def is_all_there():
        await sees(page, "#drawer", "train", "Application")
        await expect(page.get_by_label("Filter")).to_have_value("sue")
        await lists(page, "#jobs", "default/train", "default/tune")
        await sees(page, "th[aria-sort=descending]", "GPU")

    async with serving(two_teams()) as site:
        await page.goto(site.url)
        await open_tab(page, "Jobs")
        await page.get_by_label("Filter").press_sequentially("sue")
        await page.locator("th a", has_text="GPU").click()
        await page.get_by_role("link", name="train").click()
        await is_all_there()
        shared = page.url
        assert shared.endswith("#view=jobs&q=sue&job=default/train&sort=gpu")
        await page.reload()
        await is_all_there()

        await page.go_back()
        await expect(page.locator("#drawer")).to_be_hidden()
        await page.go_back()
        await page.go_back()  # all three letters
        await expect(page.locator("#jobs [data-row]")).to_have_count(3)
        await page.go_back()
        await expect(page.locator("#map")).to_be_visible()

        await page.goto("about:blank")
        await page.goto(shared)
        await is_all_there()
        odd = ("view", "resource", "show", "sort", "by", "range", "group", "node")
        for view in ("", "waiting", "timeline", "jobs", "usage"):
            words = dict.fromkeys(odd, "constructor") | ({"view": view} if view else {})
            await page.goto(f"{site.url}/#{'&'.join(map('='.join, words.items()))}&x=%")
            await sees(page, "#drawer", "There is no such node")


async def test_everything_works_by_keyboard(page):
    async def press(*keys):
        for key in keys:
            await page.keyboard.press(key)

    async with serving(two_teams()) as site:
        await page.goto(site.url)
        await sees(page, "#next", "tune")
        await press("1", "ArrowRight")
        await expect(page.locator("#readout")).to_have_text("n1, 100% GPU")
        await press("Enter")
        await sees(page, "#drawer", "default/train-0")
        await press("Escape")
        await expect(page.locator("#map")).to_be_focused()

        await press("Tab", "ArrowDown", "ArrowDown", "Enter")
        await expect(page.locator("#filter")).to_have_value("root.b")
        await sees(page, "#next", "Nothing here matches")
        await press("Escape", "/", "t", "r", "a")
        await sees(page, "#nodes-head", "2 of 3 match")
        await press("Escape", "Escape", "2", "Enter")
        await sees(page, "#drawer", "raise the maximum of queue root.a", "Held bydefault/train")
        await sees(page, "#drawer", f"--server {site.url} --pod default/tune")

        await press("Escape", "1", "r", "r", "p")
        await sees(page, '.queue[data-key="root.a"]', "4 of 40 CPU")
        await sees(page, "#status", "Paused")
        await press("?")
        await sees(page, "#drawer", "Pause updates")


async def test_it_follows_the_system_theme_and_every_view_fits_a_phone(page):
    async with serving(world := two_teams()) as site:
        reclaim(world)
        await page.emulate_media(color_scheme="dark")
        await page.goto(site.url)
        await expect(page.locator("body")).to_have_css("background-color", "rgb(12, 18, 24)")
        await page.keyboard.press("t")
        await page.reload()
        await expect(page.locator("body")).to_have_css("background-color", "rgb(243, 245, 248)")
        await page.set_viewport_size({"width": 380, "height": 800})
        for name in ("Waiting", "Timeline", "Jobs", "Usage", "Preemptions", "Overview"):
            await open_tab(page, name)
            await expect(page.locator("main [data-row]:visible").first).to_be_visible()
            assert await page.evaluate("document.documentElement.scrollWidth") <= 380, name


async def test_it_asks_for_the_token(page, tmp_path):
    (file := tmp_path / "token").write_text("secret")
    async with serving(two_teams(), token_file=file) as site:
        await page.goto(f"{site.url}/#view=jobs")
        await page.get_by_label("Token").fill("guess")
        await page.keyboard.press("Enter")
        await sees(page, "#login", "That token was refused")
        await page.get_by_label("Token").fill("secret")
        await page.keyboard.press("Enter")
        await sees(page, "#jobs", "train")
        await page.reload()
        await sees(page, "#jobs", "train")
        assert not any("secret" in url for url in [*page.requests, page.url])


async def see_only_text(page, *views):
    for name in views:
        await open_tab(page, name)
        await sees(page, "#page", SHOWN)
        assert await page.locator("#injected, img").count() == 0
    await page.locator("#jobs [data-row]", has_text=SHOWN).first.click()
    await page.reload()  # so it has also been through the address
    await expect(page.locator("#drawer-title")).to_have_text(SHOWN)
    await sees(page, "#drawer .facts", f"User{SHOWN}")
    await sees(page, "#drawer .why", SHOWN[:20])
    assert await page.locator("#injected, img").count() == 0
    # Should a mistake ever hand the page markup, the policy stops it.
    with pytest.raises(Exception, match="TrustedHTML"):
        await page.evaluate("document.body.innerHTML = '<b>'")


async def test_markup_in_an_annotation_stays_text(page):
    world = two_teams().finish("tune")
    theirs = {"labels": {"queue": "root.b"}, "annotations": {APP_ID: MARKUP} | by(MARKUP)}
    world.add(pod("p", schedulingGates=[{"name": MARKUP}], **theirs), pod("q", gpu=1, **theirs))
    world.add(node("__proto__", labels={"constructor": MARKUP, ZONE: MARKUP})).run(100)
    async with serving(world) as site:
        await page.goto(f"{site.url}/#view=usage&by=user")
        await sees(page, "#usage", SHOWN)
        await see_only_text(page, "Usage", "Timeline", "Waiting", "Jobs")


async def test_markup_stays_text_in_a_file_too(page, tmp_path):
    annotations = {APP_ID: MARKUP, USER: by(MARKUP)[USER]}
    spec = {"containers": [{"name": "c"}], "schedulingGates": [{"name": MARKUP}]}
    manifest = {"metadata": {"name": "p", "annotations": annotations}, "spec": spec}
    dump = write(tmp_path / "<b id=injected>.yaml", {"apiVersion": "v1", "kind": "Pod", **manifest})
    assert (await plan(dump, "--html", tmp_path / "plan.html"))[0] == 0
    await page.goto((tmp_path / "plan.html").as_uri())
    await sees(page, "#nodes", "The cluster has no nodes")
    await see_only_text(page, "Result", "Waiting", "Jobs")


async def test_a_what_if_is_one_file_that_opens_on_the_difference(page, tmp_path):
    file = tmp_path / "plan.html"
    code, printed = await plan(EXAMPLE, "--drain", "a100-3", "--html", file)
    assert code == 0
    await page.goto(file.as_uri())
    await expect(page.locator("#status")).to_have_text("Plancluster.yaml --drain a100-3")
    await lists(page, "#page", "serving/chat-70b")
    said = "from a100-1 for research/pretrain: queue root.research is reclaiming"
    assert all(each in printed for each in ("Would be evicted", said, "11 -> 3", "1 evicted"))
    await sees(page, "#evicted", "Would be evicted", said)
    await sees(page, "#queue-changes", "root.servingGPU11 GPU3 GPU")
    await sees(page, "#page .tiles", "Pods evicted21 without the changes")

    await open_tab(page, "Preemptions")
    await search(page, "root.serving")
    await sees(page, "#preemptions", "serving/chat-70b gave way to research/pretrain")
    await page.go_back()
    await open_tab(page, "Waiting")
    await page.locator("#waiting tr", has_text="taint").locator("[data-row]").click()
    await sees(page, "#drawer .remedy", "tolerate the taint")
    await page.locator("#drawer .why").get_by_role("link", name="l4-1").click()
    await sees(page, "#drawer", "nvidia.com/gpu:NoSchedule")
    assert page.requests == [file.as_uri()]


async def test_html_overwrites_no_input(tmp_path):
    (dump := tmp_path / "dump.yaml").write_text("kind: List\n")
    code, errors = await plan("--html", dump, dump)
    assert (code, dump.read_text()) == (2, "kind: List\n") and "is an input" in errors
