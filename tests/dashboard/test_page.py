import asyncio
import sys
from importlib.resources import files

import pytest
from playwright.async_api import expect

from moorage.web.dashboard import view
from tests.support.builders import in_queue, node, pod
from tests.support.manifests import write
from tests.support.readers import USER, RecordedWorld, by, reclaim, serving, two_teams

pytestmark = pytest.mark.asyncio(loop_scope="module")

MARKUP = '</script><!--<img src=x onerror="alert(1)"><b id=injected>\u202e'
SHOWN = MARKUP.replace("\u202e", "\\u202e")
APP_ID = "yunikorn.apache.org/app-id"
ZONE = "topology.kubernetes.io/zone"
INKS = """canvas => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return new Set(new Uint32Array(data.buffer)).size;
}"""


async def plan(*arguments):
    command = [sys.executable, "-m", "moorage", "plan", *map(str, arguments)]
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
    _, errors = await process.communicate()
    return process.returncode, errors.decode()


async def test_it_shows_the_cluster_and_follows_it(page):
    world = two_teams()
    async with serving(world) as site:
        await page.goto(site.url)
        await expect(page.locator(".tile").first).to_contain_text("88%7 of 8 GPU")
        queue = page.locator('.queue[data-key="root.a"]')
        await expect(queue).to_contain_text("7 of 8 GPU2 guaranteed · 2 pending")
        borrowed = await queue.locator(".on-loan").get_attribute("style")
        assert borrowed == "--size: 62.50%;"
        await expect(page.locator("#waiting")).to_contain_text("request at most 1 nvidia.com/gpu")
        await expect(page.locator("#jobs tr", has_text="train")).to_contain_text("sueRunning2 of 2")
        await expect(page.locator("#nodes-foot")).to_contain_text("1 cordoned")

        await queue.get_by_role("button").focus()
        reclaim(world).metrics.reloaded("queues", ok=False, problem="line 3: no such key")
        await expect(page.locator("#preemptions")).to_contain_text(
            "default/train-1 gave way to default/serve"
        )
        await expect(page.locator(".banner")).to_contain_text("line 3: no such key")
        await expect(page.locator("#configuration")).to_contain_text("Refused an edit of --queues")
        await expect(queue.get_by_role("button")).to_be_focused()
    await expect(page.locator("#status")).to_contain_text("Unreachable")
    await expect(page.locator(".banner").first).to_contain_text("This is not up to date")
    assert all(url.startswith(site.url) for url in page.requests)


async def test_everything_works_by_keyboard(page):
    async def press(*keys):
        for key in keys:
            await page.keyboard.press(key)

    async with serving(two_teams()) as site:
        await page.goto(site.url)
        drawer, jobs = page.locator("#drawer"), page.locator("#jobs tbody tr")
        await expect(jobs).to_have_count(3)
        await press("1", "ArrowRight")
        await expect(page.locator("#readout")).to_have_text("n1, 100% GPU")
        await press("Enter")
        await expect(drawer).to_contain_text("default/train-0")
        await press("Escape")
        await expect(page.locator("#map")).to_be_focused()

        await press("2", "ArrowDown", "ArrowDown", "Enter")
        await expect(page.locator("#filter")).to_have_value("root.b")
        await expect(page.locator("#jobs")).to_contain_text("Nothing here matches")
        await press("Escape", "/", "t", "r", "a")
        await expect(jobs).to_have_count(1)
        await expect(page.locator("#nodes-head")).to_contain_text("2 of 3 match")
        await press("Escape", "Escape", "5", "Enter")
        await expect(drawer).to_contain_text("raise the maximum of queue root.a")
        await expect(drawer).to_contain_text(f"--server {site.url} --pod default/tune")
        await press("Escape", "3", "Enter")
        await expect(page.locator("#waiting .why")).to_have_count(0)

        await press("r", "r", "p")
        await expect(page.locator('.queue[data-key="root.a"]')).to_contain_text("4 of 40 CPU")
        await expect(page.locator("#status")).to_contain_text("Paused")
        await press("?")
        await expect(drawer).to_contain_text("Pause updates")


async def test_it_follows_the_system_theme_until_told_otherwise(page):
    async with serving(two_teams()) as site:
        await page.emulate_media(color_scheme="dark")
        await page.goto(site.url)
        await expect(page.locator("body")).to_have_css("background-color", "rgb(12, 18, 24)")
        await page.keyboard.press("t")
        await page.reload()
        await expect(page.locator("body")).to_have_css("background-color", "rgb(243, 245, 248)")
        await page.set_viewport_size({"width": 380, "height": 800})
        await expect(page.locator(".tile").first).to_be_visible()
        assert await page.evaluate("document.documentElement.scrollWidth") <= 380


async def test_it_asks_for_the_token(page, tmp_path):
    (file := tmp_path / "token").write_text("secret")
    async with serving(two_teams(), token_file=file) as site:
        await page.goto(site.url)
        await page.get_by_label("Token").fill("guess")
        await page.keyboard.press("Enter")
        await expect(page.locator("#login")).to_contain_text("That token was refused")
        await page.get_by_label("Token").fill("secret")
        await page.keyboard.press("Enter")
        await expect(page.locator("#jobs")).to_contain_text("train")
        await page.reload()
        await expect(page.locator("#jobs")).to_contain_text("train")
        assert not any("secret" in url for url in page.requests)


async def see_only_text(page):
    await expect(page.locator("#waiting .why")).to_contain_text(SHOWN[:20])
    await page.locator("#jobs tbody button", has_text=SHOWN).first.click()
    await expect(page.locator("#drawer-title")).to_have_text(SHOWN)
    await expect(page.locator("#drawer .facts")).to_contain_text(f"User{SHOWN}")
    assert await page.locator("#injected, img").count() == 0
    # Should a mistake ever hand the page markup, the policy stops it.
    with pytest.raises(Exception, match="TrustedHTML"):
        await page.evaluate("document.body.innerHTML = '<b>'")


async def test_markup_in_an_annotation_stays_text(page):
    world = two_teams().finish("tune")
    annotations = {APP_ID: MARKUP} | by(MARKUP)
    gates = [{"name": MARKUP}]
    world.add(pod("p", labels={"queue": "root.b"}, annotations=annotations, schedulingGates=gates))
    world.add(node("__proto__", labels={"constructor": MARKUP, ZONE: MARKUP})).run()
    async with serving(world) as site:
        await page.goto(site.url)
        await see_only_text(page)


async def test_markup_stays_text_in_a_file_too(page, tmp_path):
    annotations = {APP_ID: MARKUP, USER: by(MARKUP)[USER]}
    spec = {"containers": [{"name": "c"}], "schedulingGates": [{"name": MARKUP}]}
    manifest = {"metadata": {"name": "p", "annotations": annotations}, "spec": spec}
    dump = write(tmp_path / "<b id=injected>.yaml", {"apiVersion": "v1", "kind": "Pod", **manifest})
    assert (await plan(dump, "--html", tmp_path / "plan.html"))[0] == 0
    await page.goto((tmp_path / "plan.html").as_uri())
    await expect(page.locator("#nodes")).to_contain_text("The cluster has no nodes")
    await see_only_text(page)


async def test_a_plan_is_one_file_that_needs_nothing_else(page, tmp_path):
    example, file = files("moorage") / "examples/cluster.yaml", tmp_path / "plan.html"
    assert await plan(example, "--html", file) == (0, "")
    await page.goto(file.as_uri())
    await expect(page.locator("#status")).to_have_text("Plancluster.yaml")
    await expect(page.locator("#preemptions")).to_contain_text("gave way to gang research/pretrain")
    await expect(page.locator("#waiting .remedy").first).to_contain_text("tolerate the taint")
    await page.locator("#waiting .why").get_by_role("button", name="l4-1").click()
    await expect(page.locator("#drawer")).to_contain_text("nvidia.com/gpu:NoSchedule")
    assert page.requests == [file.as_uri()]


async def test_html_overwrites_no_input(tmp_path):
    (dump := tmp_path / "dump.yaml").write_text("kind: List\n")
    code, errors = await plan("--html", dump, dump)
    assert (code, dump.read_text()) == (2, "kind: List\n") and "is an input" in errors


async def test_five_thousand_nodes_fit_one_screen_and_any_can_be_found(page, monkeypatch):
    monkeypatch.setattr(view.build_view, "__defaults__", ("", 10))
    world = RecordedWorld(*(node(f"n-{n}", labels={ZONE: f"z{n % 3}"}) for n in range(5000)))
    placed = (
        pod(f"p-{n}", 1 + n % 4, on=f"n-{n}", at=-n, labels=in_queue("a", f"job-{n}."))
        for n in range(0, 5000, 7)
    )
    async with serving(world.add(*placed)) as site:
        await page.goto(site.url)
        await expect(page.locator("#nodes-head")).to_contain_text("5,000")
        await expect(page.locator("#jobs")).to_contain_text("705 more are not listed")
        canvas = page.locator("#map")
        assert (await canvas.bounding_box())["height"] <= 400 and await canvas.evaluate(INKS) > 5
        assert await page.locator("*").count() < 1500
        await canvas.hover(position={"x": 6, "y": 28})
        await expect(page.locator("#tip b")).to_have_text("n-0")

        await page.get_by_label("Filter").fill("job-4998.")  # which the server had left out
        await expect(page.locator("#nodes-head")).to_contain_text("1 of 5,000 match")
        for key in ("Enter", "Home", "Enter"):
            await page.keyboard.press(key)
        await expect(page.locator("#drawer")).to_contain_text("default/p-4998")
