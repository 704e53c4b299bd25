"""One search for the victims of one job under one right: chosen in arrays, confirmed in a trial."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import compress, islice

import numpy as np

from moorage.cluster.columns import Floats, Mask
from moorage.cluster.nodes import Nodes
from moorage.engine.making_room.room import Room, When
from moorage.engine.making_room.victims.choosing import SMALL, Chooser, Layout
from moorage.engine.making_room.victims.greedy import paid
from moorage.engine.making_room.victims.losses import Debt, Losses, Pick, Toll
from moorage.engine.making_room.victims.rules import Rules
from moorage.engine.making_room.victims.site import Choice, Site
from moorage.engine.making_room.victims.survey import Survey
from moorage.engine.placing.arranging import Arranger
from moorage.engine.placing.diagnosis import Diagnosis
from moorage.engine.placing.domains import mutual_affinity, outside_affinity
from moorage.engine.state import running as pods
from moorage.engine.state import topics
from moorage.engine.state.backlog import Wake
from moorage.engine.state.lacks import less_claims, slots_in
from moorage.engine.state.reservations import Reservations
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.tasks import BY_SERIAL, Task, Want
from moorage.jobs.wants import Wanted
from moorage.objects.selectors import meets
from moorage.objects.size import accelerators

_MAX_CONFIRMATIONS = 3
_MAX_PAYERS = 256
_BARRED = -1e30  # the room of a node that an extender has refused
# Each try of a node runs the filters, so these bound the work when slots keep being wrong.
_MAX_TRIES, _MAX_COMPARED = 500, 64
# Sparing a victim may mean arranging the job afresh. These bound the victims, and the pods placed.
_MAX_CLEARED, _MAX_REARRANGED = 128, 1024


class Hunt(EnginePart):
    """Use it inside a trial without the job's own holds. It changes nothing.

    With `stacked`, others' reservations count as if their pods were there already. Without it, a
    search that evicts nobody ignores them. `spared` are further pods of `Running` that must stay.
    """

    def __init__(
        self,
        state: SharedState,
        arranger: Arranger,
        want: Want,
        rules: Rules,
        debts: Sequence[Debt] = (),
        stacked: bool = False,
        spared: Sequence[int] = (),
    ) -> None:
        super().__init__(state)
        self._arranger, self._demand, self._placer = arranger, arranger.demand, arranger.placer
        self._want, self.rules, self._debts, self._stacked = want, rules, debts, stacked
        self._spared = spared
        self._names = self._ledger.cluster.table.names
        self._toll, self._picks = Toll(), tuple[Pick, ...]()
        self._lifted: dict[Task, Callable[[], None]] = {}
        """What the trial has taken out so far, with how to put each back."""
        self._layout: Layout | None = None
        self._by_slots = True
        self._least_by_slots: int | None = None
        running, self._start = self._running, self._free()
        short = self.short if rules.claim else []
        self.lacking = sorted({*short, *(debt.resource for debt in debts)}) or self._demand.names
        self.lacking = rules.claim.as_charged(self.lacking) if rules.claim else self.lacking
        self.reach = rules.reach(self.lacking)
        reached = self.eligible = running.reached(self.reach)
        reached[[running.index[task] for task in rules.beyond_reach]] = True
        if (vetoed := rules.vetoed(running)) is not None:
            self.eligible = reached & ~vetoed
        if rules.evicts and (own := [*running.needed_by(want.tasks), *spared]):
            self.eligible = self.eligible.copy()
            self.eligible[own] = False
        if rules.evicts:  # a rigid gang is safe if any member is
            units, safe = running.numbers[pods.UNIT], np.zeros(len(reached), bool)
            safe[units[(running.numbers[pods.STATE] == pods.STAYING) & ~self.eligible]] = True
            self.eligible = self.eligible & ~safe[units]
        self._narrowed = bool((reached & ~self.eligible).any())
        self._most = self._start + running.usage(self._demand.names, self.eligible)
        self.possible = bool(self._demand.hosts(want, self._most).any())
        """Whether there are slots enough with every eligible pod gone."""

    @cached_property
    def short(self) -> list[str]:
        """The resources for want of which the job has too few slots."""
        return self._demand.lacking(self._want, self._start)

    @cached_property
    def losses(self) -> Losses:
        return Losses(
            self._ledger, self._running, self.rules, self.eligible, self.lacking, self._debts
        )

    def run(self) -> Room | None:
        """The cheapest plan found."""
        if not self.possible or (self._debts and not self._payers):
            return None
        best = self._build_up()
        if best is not None and best[0] == self._least_by_slots:
            return best[1]  # slots are optimistic, so the filters cannot do with less
        if self.rules.evicts and (self._want.parts or not self._demand.plain):
            # Slots do not tell the whole story, so neither do they tell whom the job can spare.
            plans = [best and self._pare_down(best[1].victims), best]
            if best is None or (best[1].victims and self.eligible.sum() <= _MAX_CLEARED):
                plans += map(self._pare_down, self._clearings())
            best = min(filter(None, plans), key=lambda each: each[0], default=None)
        if best is None and self.rules.evicts and (company := self._company()):
            # Clearing a node takes with it the very pod that the job has to be near.
            parts = self._state, self._arranger, self._want, self.rules, self._debts
            return Hunt(*parts, self._stacked, company).run()
        return best and best[1]

    def _company(self) -> list[int]:
        """Eligible pods that the job must be near: of those alike on a node, the smallest."""
        running, kept = self._running, dict[Hashable, int]()
        for wanted in () if self._spared else outside_affinity(self._want.tasks):
            found = [
                task
                for task in compress(running.tasks, self.eligible.tolist())
                if meets(task.pod.metadata.labels, wanted)
            ]
            found.sort(
                key=lambda task: (-accelerators(task.pod.requests), self.losses.alone((task,)))
            )
            for task in found:
                index = running.index[task]
                kept[wanted, task.pod.metadata.namespace, int(running.rows[index])] = index
        return list(kept.values())

    def fewest(self, most: int) -> float:
        """No plan has fewer victims than this, unless it has more than `most`."""
        running, demand, want = self._running, self._demand, self._want
        chosen = np.flatnonzero(self.eligible & (running.rows >= 0))
        largest = np.zeros_like(self._start)
        for own, requests in zip(largest, running.requests(demand.names, chosen), strict=True):
            np.maximum.at(own, running.rows[chosen], requests)
        taken = np.arange(most + 1)
        rooms = np.minimum(self._start + taken[:, None, None] * largest, self._most)
        domains = demand.domains(want.required, None, want.anchors)
        victims = np.zeros(domains.max(initial=0) + 1)
        for kind, count, _ in demand.minimums(want):
            # Slots are bought in any fraction, each at the best rate that its node ever gives.
            slots = np.array([kind.slots(room) for room in rooms])
            missing, gains = count - np.bincount(domains, slots[0]), slots[1:] - slots[0]
            rates = (gains / taken[1:, None]).max(axis=0)
            order = np.lexsort((-rates, domains))
            order = order[rates[order] > 0]
            within, gain = domains[order], gains[-1, order]
            before = np.cumsum(gain) - gain
            before -= before[np.searchsorted(within, within)]
            bought = np.clip(missing[within] - before, 0, gain)
            cost = np.bincount(within, bought / rates[order], len(victims))
            enough = np.bincount(within, gain, len(victims)) >= missing
            victims = np.maximum(victims, np.where(enough, cost, np.inf))
        return float(np.ceil(victims[1:].min(initial=np.inf) - 1e-9))

    def _build_up(self) -> tuple[int, Room] | None:
        """Take victims as the job's pods come to need their room."""
        want, demand = self._want, self._demand
        if not want.parts:
            layouts = self._chooser(self._start, self._payers).layouts(want, None)
            self._least_by_slots = self.losses.price(layouts[0].choice.toll) if layouts else None
            for layout in layouts[:_MAX_CONFIRMATIONS]:
                if found := self._attempt(layout.nodes, layout):
                    return found
            if demand.plain or not (layouts or self._debts):
                return None
        # Group by group; or pod by pod, if the filters have refused what the slots allowed.
        for self._by_slots in (True, False)[not want.parts : 2 - demand.plain]:
            domains = islice(self._grounds(want, None), SMALL)
            attempts = filter(None, (self._attempt(nodes, None) for nodes in domains))
            best = min(
                islice(attempts, max(1, _MAX_COMPARED // want.count // 4)),
                key=lambda each: each[0],
                default=None,
            )
            if best is not None:
                return best
        return None

    def _clearings(self) -> Iterator[list[Task]]:
        """For each of the likeliest domains, as many victims as the rules and our bounds allow."""
        running, losses, survey = self._running, self.losses, self._survey(self._start)
        most = min(_MAX_CLEARED, _MAX_REARRANGED // self._want.count)
        grounds = survey.grounds(self._want, None, survey.levels[-1])
        for ground in islice(grounds, _MAX_CONFIRMATIONS if most >= self._want.count else 0):
            rows = dict.fromkeys(ground.rows + np.flatnonzero(ground.nodes).tolist())
            there = (index for row in rows for index in running.on(self._names[row]))
            tasks = [running.tasks[n] for n in islice(filter(self.eligible.item, there), most)]
            toll = Toll()
            for task in sorted(tasks, key=lambda task: losses.alone((task,))):
                toll = (losses.add(toll, [task]) or (toll,))[0]
            yield sorted(losses.victims(toll.dead), key=BY_SERIAL)

    def waits(self, wake: Wake, diagnosis: Diagnosis | None) -> None:
        """After a search that failed: note what could change that."""
        demand = self._demand
        wake.lacks += demand.lacks(self._want, self._most, self.reach)
        if self._narrowed or (
            self.possible and (self._debts or demand.kinds[1:] or not demand.plain)
        ):
            wake.topics.add(topics.POD_LEFT)
        if self.possible and self.rules.evicts:  # the room that victims free may be claimed
            claiming = (each for each in self._reservations.respected if each.claims or each.in_sum)
            wake.topics |= {(Reservations, each.job) for each in claiming}
        if self.possible and not demand.plain and diagnosis is not None:
            wake.topics |= diagnosis.wake_topics()

    def one_exit_will_do(self) -> bool:
        """For a lone pod: whether the end of some one eligible pod would make a slot."""
        running, kind = self._running, self._demand.kinds[0]
        chosen = np.flatnonzero(self.eligible & (running.rows >= 0))
        rows = running.rows[chosen]
        room = self._start[:, rows] + running.requests(self._demand.names, chosen)
        return bool((slots_in(room, kind.vector) * kind.nodes()[rows]).any())

    def widened(self, room: Room, more: Sequence[Task]) -> bool:
        """Add further victims to a plan, if the rules allow them."""
        if toll := self.losses.total([(*room.victims, *more)]):
            room.victims = sorted(self.losses.victims(toll.dead), key=BY_SERIAL)
        return toll is not None

    def _free(self) -> Floats:
        """The room that the job could use once the departing pods have gone."""
        running, names = self._running, self._demand.names
        free, claims = self._demand.free(), self._reservations.claimed(names)
        if self._stacked and claims is not None:
            free = free - claims
        elif self.rules.evicts:
            free = less_claims(free, claims)
        if self._ledger.departing:
            free = free + running.usage(names, self._still_there(running.in_state(pods.DEPARTING)))
        if extenders := self._placer.pipeline(lead := self._want.tasks[0]).profile.extenders:
            free[:, extenders.barred(lead.pod, Nodes(self._ledger.cluster))] = _BARRED
        return free

    def _still_there(self, chosen: Mask) -> Mask:
        chosen = chosen.copy()
        chosen[[self._running.index[task] for task in self._lifted]] = False
        return chosen

    def _survey(self, free: Floats) -> Survey:
        eligible, allowed = self._still_there(self.eligible), np.array(self._ledger.budgets.allowed)
        return Survey(self._running, self._demand, self.rules.order, eligible, free, allowed)

    def _chooser(self, free: Floats, payers: Sequence[Task]) -> Chooser:
        parts = self._running, self._names, self._demand, self.losses, self._survey(free)
        return Chooser(*parts, self._toll, payers)

    @cached_property
    def _payers(self) -> list[Task]:
        """The cheapest pods that hold what is owed; none if together they hold too little."""
        running, found = self._running, dict[Task, None]()
        for debt in self._debts:
            chosen = np.flatnonzero(self.eligible & running.under(debt.queue))
            amounts = running.charges(debt.resource, chosen)
            if amounts.sum() < debt.amount:
                return []
            chosen, amounts = chosen[amounts > 0], amounts[amounts > 0]
            facts, serials = running.facts[:, chosen], running.numbers[pods.SERIAL, chosen]
            order = np.lexsort((-serials, facts[pods.PRIORITY], facts[pods.OPTED_OUT]))
            enough = int(np.searchsorted(np.cumsum(amounts[order]), debt.amount)) + _MAX_PAYERS
            found.update((running.tasks[index], None) for index in chosen[order[:enough]].tolist())
        return list(found)

    # The trial

    def _attempt(self, nodes: Mask | None, layout: Layout | None) -> tuple[int, Room] | None:
        """Place the job on these nodes, and undo it. Gives the plan with its price."""
        ledger, arranger = self._ledger, self._arranger
        self._layout, arranger.maker = layout, self
        try:
            with ledger.undo.trial():
                placed = arranger.arrange(self._want, nodes).placed
                if not placed or not self._pay():
                    return None
                if layout is None:  # a layout has none to spare, and slots are optimistic
                    self._give_back(placed)
                return self._outcome(placed)
        finally:
            arranger.maker = None

    def _pare_down(self, victims: Sequence[Task]) -> tuple[int, Room] | None:
        """Take all these, then spare each with which the job can be arranged in any way."""
        undo, arranger, want = self._ledger.undo, self._arranger, self._want
        picks, allowed = [(task,) for task in victims], self._start.min(axis=0) > _BARRED / 2
        jobs = len(set(map(self._running.job_of, victims)))
        if not 0 < jobs * want.count <= _MAX_REARRANGED or not (toll := self.losses.total(picks)):
            return None

        def fits(_: object = None) -> bool:
            with undo.trial():
                roomy = self._demand.hosts(want, arranger.free()).any()
                return bool(roomy and arranger.plan(want, allowed).placed)

        with undo.trial():
            self._take(toll, picks, self._running.rows[self._running.in_state(pods.DEPARTING)])
            if not (self._pay() and fits()):
                return None
            self._spare(fits)
            placed = arranger.plan(want, allowed).placed
            return self._outcome(placed) if placed else None

    def _outcome(self, placed: Sequence[Task]) -> tuple[int, Room] | None:
        if (toll := self.losses.total(self._picks)) is None:
            return None
        victims = sorted(self.losses.victims(toll.dead), key=BY_SERIAL)
        if self.rules.evicts and not self._quota_admits(placed, victims):
            return None
        departing = [task for task in self._lifted if task.leaving]
        places = {task: task.placed for task in placed if task.placed}
        when = When.AFTER_EVICTIONS if self.rules.evicts else When.LATER
        return self.losses.price(toll), Room(when, places, victims, departing, self.rules)

    def _lift(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if task.placed is not None:
                self._lifted[task] = self._ledger.take_out(task, from_queue=False)
                self._ledger.undo.record(self._lifted.pop, task, None)

    def _take(self, toll: Toll, picks: Iterable[Pick], rows: Iterable[int]) -> None:
        """Lift these victims, and the pods that are leaving these nodes anyway."""
        undo, running = self._ledger.undo, self._running
        self._lift(self.losses.victims(toll.dead & ~self._toll.dead))
        for row in set(rows) if self._ledger.departing else ():
            there = (running.tasks[index] for index in running.on(self._names[row]))
            self._lift(sorted((t for t in there if t in self._ledger.departing), key=BY_SERIAL))
        undo.record(setattr, self, "_toll", self._toll)
        undo.record(setattr, self, "_picks", self._picks)
        self._toll, self._picks = toll, (*self._picks, *picks)

    def _pay(self) -> bool:
        choice = paid(self.losses, Choice(self._toll, [], {}), self._payers)
        if choice is not None:
            self._take(choice.toll, choice.picks, ())
        return choice is not None

    def _quota_admits(self, placed: Sequence[Task], victims: Sequence[Task]) -> bool:
        ledger = self._ledger
        for task in (*victims, *self._lifted):
            ledger.charge(task, False)
        for task in list(ledger.departing):
            blocked = ledger.blocked(placed)
            if blocked is None or blocked.kind != "queue":
                break
            if task.ask and blocked.queue in task.ask.application.queue.lineage:
                self._lift([task])
                ledger.charge(task, False)
        return ledger.blocked(placed) is None

    def _give_back(self, placed: Sequence[Task]) -> None:
        """Put back each victim beside which the pods fit where they are."""
        by_node: dict[str, list[Task]] = {}
        for task in placed:
            assert task.placed is not None
            by_node.setdefault(task.placed.node, []).append(task)
        distant = [t for t in placed if not self._placer.pipeline(t).is_local(t.pod)]

        def fits(returned: list[Task]) -> bool:
            nodes = dict.fromkeys(task.placed.node for task in returned if task.placed)
            near = [task for node in nodes for task in by_node.get(node, ())]
            return all(map(self._still_fits, near + distant[:_MAX_COMPARED]))

        self._spare(fits)

    def _spare(self, fits: Callable[[list[Task]], bool]) -> None:
        """Put victims back, the dearest first, if the job `fits` once they have returned."""

        def can_return(tasks: list[Task]) -> bool:
            with self._ledger.undo.trial() as trial:
                for task in tasks:
                    self._lifted[task]()
                if fits(tasks):
                    trial.keep()
            for task in tasks if trial.kept else ():
                del self._lifted[task]
            return trial.kept

        self._picks = tuple(self.losses.give_back(self._picks, self._toll, can_return))

    def _still_fits(self, task: Task) -> bool:
        assert task.placed is not None
        row = self._ledger.cluster.table.rows[task.placed.node]
        with self._ledger.undo.trial():
            self._ledger.lift(task)
            return self._placer.pipeline(task).fits(task.pod, row)

    # What the arranger asks of a `RoomMaker`

    def domains(self, want: Want, within: Mask | None) -> Iterable[Mask | None]:
        return (
            islice(self._grounds(want, within), _MAX_CONFIRMATIONS) if want.required else [within]
        )

    def _grounds(self, want: Want, within: Mask | None) -> Iterator[Mask]:
        survey = self._survey(self._free())
        seen: set[int] = set()
        for level in dict.fromkeys((survey.lowest(want, within), survey.levels[-1])):
            for ground in survey.grounds(want, within, level):
                if (first := int(ground.nodes.argmax())) not in seen:
                    seen.add(first)
                    yield ground.nodes
                    if not want.anchors and (key := mutual_affinity(want.tasks)):
                        yield from (
                            each.nodes for each in survey.grounds(want, ground.nodes, level, key)
                        )

    def for_group(self, want: Want, within: Mask | None) -> tuple[Want, Mapping[Task, str]]:
        layout = self._layout
        if layout is None and self._by_slots:
            inside = Wanted(want.tasks, want.count, want.roles, preferred=want.preferred)
            layout = next(iter(self._chooser(self._free(), ()).layouts(inside, within)), None)
        if layout is None:
            return want, {}
        choice, kind_of = layout.choice, self._demand.kind_of
        self._take(choice.toll, choice.picks, (row for own in choice.rows.values() for row in own))
        rows = {kind: iter(own) for kind, own in choice.rows.items()}
        return layout.want, {t: self._names[next(rows[kind_of[t]])] for t in layout.want.tasks}

    def for_pod(self, task: Task, within: Mask | None) -> int | None:
        """Ask the filters which victims each likely node would need, and take the cheapest."""
        if self._layout is not None or self._by_slots:
            return None
        pipeline, free = self._placer.pipeline(task), self._free()
        helpful = pipeline.diagnose(task.pod).evictable() & (True if within is None else within)
        survey, alone = self._survey(free), Wanted([task])
        site = Site(
            self._running, self._names, self._demand, self.losses, survey.upto(np.inf), free
        )
        # Where it has the room already, something other than room keeps it out.
        rows = np.flatnonzero(helpful & (self._demand.kind_of[task].slots(free) > 0)).tolist()
        for ground in survey.grounds(alone, helpful, survey.levels[-1]):
            rows = list(dict.fromkeys(ground.rows[:SMALL] + rows + ground.rows))
        found = filter(None, (self._reprieve(task, row, site) for row in rows[:_MAX_TRIES]))
        some = islice(found, max(1, _MAX_COMPARED // self._want.count))
        if (best := min(some, key=lambda each: self.losses.price(each[0]), default=None)) is None:
            return None
        toll, picks, row = best
        self._take(toll, picks, [row])
        # The rest of a victim's gang may have been what the pod had to be near.
        return row if pipeline.fits(task.pod, row) else None

    def _reprieve(self, task: Task, row: int, site: Site) -> tuple[Toll, list[Pick], int] | None:
        """Take all that may go from the node, then spare each that the pod can fit beside."""
        ledger, losses, fits = self._ledger, self.losses, self._placer.pipeline(task).fits
        priced = [
            (added[0].cost, pick)
            for pick, _ in site.picks(row)
            if (added := losses.add(self._toll, pick))
        ]
        every = [pick for _, pick in sorted(priced, key=lambda each: each[0])]
        affordable, toll = [], self._toll
        for pick in every:
            if added := losses.add(toll, pick):
                toll = added[0]
                affordable.append(pick)
        for picks in (every, affordable)[: 1 + (every != affordable)]:
            with ledger.undo.trial():
                self._take(self._toll, (), [row])
                restorers = [[ledger.take_out(t, from_queue=False) for t in pick] for pick in picks]
                if not fits(task.pod, row):
                    return None
                needed = []
                for pick, own in zip(picks[::-1], restorers[::-1], strict=True):
                    for put_back in own:
                        put_back()
                    if not fits(task.pod, row):
                        needed.append(pick)
                        for each in pick:
                            ledger.lift(each)
            if added := losses.add(self._toll, [each for pick in needed for each in pick]):
                return added[0], needed, row
        return None
