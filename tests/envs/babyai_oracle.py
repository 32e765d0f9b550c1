"""BabyAI-Text in plain Python, written the slow and literal way. It shares no code with the JAX version.

A level is a dict with the fields of a recorded episode.
"""

import functools

COLOURS = ("red", "green", "blue", "purple", "yellow", "grey")
TYPES = ("key", "ball", "box")
FAMILIES = ("goto", "pickup", "open", "putnext", "pickup_then_goto")
RESERVED = {("yellow", "box"), ("red", "key"), ("green", "ball")}
ACTIONS = ("turn left", "turn right", "go forward", "pick up", "drop", "toggle")
DIRECTIONS = ((1, 0), (0, 1), (-1, 0), (0, -1))


def kind(thing):
    return thing["color"], thing.get("type", "door")


def place(thing):
    return thing["x"], thing["y"]


def distance(one, other):
    return abs(one[0] - other[0]) + abs(one[1] - other[1])


def steps(count):
    return f"{count} step{'s' if count > 1 else ''}"


def mission(level):
    goal = level["goal"]
    if level["family"] == "open":
        return " ".join(filter(None, ["open the", goal["a"]["color"], "door"]))
    kinds = list(map(kind, level["objects"]))
    a, b = (x and f"{'the' if kinds.count(kind(x)) == 1 else 'a'} {' '.join(kind(x))}" for x in (goal["a"], goal["b"]))
    return {
        "goto": f"go to {a}",
        "pickup": f"pick up {a}",
        "putnext": f"put {a} next to {b}",
        "then": f"pick up {a}, then go to {b}",
        "after": f"go to {b} after you pick up {a}",
    }[goal["form"] or level["family"]]


class Episode:
    def __init__(self, level):
        self.level, self.mission = level, mission(level)
        self.grid = {place(thing): dict(thing) for thing in level["objects"] + level["doors"]}
        self.x, self.y, self.direction = level["agent"]
        self.a, self.b = (x and kind(x) for x in (level["goal"]["a"], level["goal"]["b"]))
        self.carried, self.fetched, self.remembered = None, False, self.cells_of(self.b)
        self.seen, self.taken = [self.describe()], []

    def cells_of(self, wanted):
        return {cell for cell, thing in self.grid.items() if kind(thing) == wanted}

    def cell(self, ahead=1, right=0):
        dx, dy = DIRECTIONS[self.direction]
        return self.x + ahead * dx - right * dy, self.y + ahead * dy + right * dx

    def is_free(self, cell):
        return cell not in self.grid and cell[0] % 7 != 0 and cell[1] % 7 != 0

    def step(self, action):
        """The reward, and whether the episode is over."""
        front = self.cell()
        faced, took, dropped, opened = self.grid.get(front), None, None, False
        if action in ("turn left", "turn right"):
            self.direction = (self.direction + (1 if action == "turn right" else -1)) % 4
        elif action == "go forward" and self.is_free(front):
            self.x, self.y = front
        elif action == "pick up" and faced and "type" in faced and not self.carried:
            self.carried = self.grid.pop(front)
            took = kind(self.carried)
        elif action == "drop":
            if self.carried and self.is_free(front):
                self.grid[front], dropped, self.carried = self.carried, kind(self.carried), None
            self.remembered = self.cells_of(self.b)
        elif action == "toggle" and faced:
            if faced.get("type") == "box":
                del self.grid[front]
            elif "state" in faced and self.carried and kind(self.carried) == (faced["color"], "key"):
                faced["state"], opened = "open", True
        self.fetched |= took == self.a
        success = {
            "goto": self.cell() in self.cells_of(self.a),
            "pickup": took == self.a,
            "open": opened,
            "putnext": dropped == self.a and any(distance(front, cell) == 1 for cell in self.cells_of(self.b)),
            "pickup_then_goto": self.fetched and self.cell() in self.remembered,
        }[self.level["family"]]
        self.seen.append(self.describe())
        self.taken.append(action)
        count, limit = len(self.taken), self.level["max_steps"]
        return 1 - 0.9 * (count / limit) if success else 0.0, success or count == limit

    def describe(self):
        sentences = [f"You carry a {' '.join(kind(self.carried))}"] if self.carried else []
        for word, ahead, right, reach in (("forward", 1, 0, 6), ("left", 0, -1, 3), ("right", 0, 1, 3)):
            stop = next((n for n in range(1, reach + 1) if not self.is_free(self.cell(n * ahead, n * right))), None)
            if stop and self.cell(stop * ahead, stop * right) not in self.grid:
                sentences.append(f"You see a wall {steps(stop)} {word}")
        for right in range(-3, 4):
            for ahead in range(6, -1, -1):
                if thing := self.grid.get(self.cell(ahead, right)):
                    where = [f"{steps(abs(right))} {'left' if right < 0 else 'right'}"] if right else []
                    where += [f"{steps(ahead)} forward"] if ahead else []
                    name = " ".join(filter(None, [thing.get("state"), *kind(thing)]))
                    sentences.append(f"You see a {name} {' and '.join(where)}")
        return sentences

    def prompt(self, history=3):
        text = f"Possible action of the agent: {', '.join(ACTIONS)} \n Goal of the agent: {self.mission}"
        for i, (sentences, action) in enumerate(list(zip(self.seen, [*self.taken, ""], strict=True))[-history:]):
            text += f" \n Observation {i}: {''.join(f'{sentence}, ' for sentence in sentences)}\n Action {i}: {action}"
        return text


def draw_level(rng, family, split="train"):
    """As the original does: scatter, name something, and start again until every condition holds."""
    while True:
        level = _two_rooms(rng, split) if family == "open" else _one_room(rng, family)
        named = [kind(level["goal"][name]) for name in "ab" if level["goal"][name] and family != "open"]
        level |= {"family": family, "height": 8, "max_steps": 64 if family in ("goto", "pickup") else 128}
        if all((each in RESERVED) == (split == "test") for each in named) and is_sound(level):
            return level


def is_sound(level):
    """Everything is in reach, and a `putnext` mission is not done already."""
    episode = Episode.__new__(Episode)
    episode.grid = {place(thing): thing for thing in level["objects"] + level["doors"]}
    flooded, touched = [tuple(level["agent"][:2])], set()
    for x, y in flooded:
        beside = {(x + dx, y + dy) for dx, dy in DIRECTIONS} - touched
        flooded += filter(episode.is_free, beside)
        touched |= beside
    if level["family"] == "putnext":
        a, b = (episode.cells_of(kind(level["goal"][name])) for name in "ab")
        if any(distance(one, other) <= 1 for one in a for other in b):
            return False
    return touched >= set(episode.grid)


@functools.cache
def _floor(west=0):
    return tuple((west + x, y) for x in range(1, 7) for y in range(1, 7))


@functools.cache
def _away_from(centre, floor):
    return [cell for cell in floor if distance(cell, centre) >= 2]


def _scatter(rng, count, floor, centre):
    cells = rng.sample(_away_from(centre, floor), count)
    return [{"type": rng.choice(TYPES), "color": rng.choice(COLOURS), "x": x, "y": y} for x, y in cells]


def _one_room(rng, family):
    agent, needs_b = rng.choice(_floor()), family in ("putnext", "pickup_then_goto")
    objects = _scatter(rng, 10 if needs_b else 9, _floor(), agent)
    a, b = rng.choice(objects), rng.choice(objects)
    while b is a and list(map(kind, objects)).count(kind(a)) == 1:
        b = rng.choice(objects)
    form = rng.choice(["then", "after"]) if family == "pickup_then_goto" else None
    goal = {"a": a, "b": b if needs_b else None, "form": form}
    return {"width": 8, "agent": [*agent, rng.randrange(4)], "objects": objects, "doors": [], "goal": goal}


def _two_rooms(rng, split):
    colour = rng.choice(["red", "grey"] if split == "test" else ["yellow", "green", "blue", "purple"])
    door, floor = {"color": colour, "x": 7, "y": rng.randint(1, 6), "state": "locked"}, _floor(rng.choice([0, 7]))
    objects = _scatter(rng, 9, floor, (11, 4))
    objects[0] |= {"type": "key", "color": colour}
    taken = set(map(place, [*objects, door]))
    while True:
        (x, y), direction = rng.choice(floor), rng.randrange(4)
        if not taken & {(x, y), (x + DIRECTIONS[direction][0], y + DIRECTIONS[direction][1])}:
            break
    named = split == "test" or rng.random() < 0.5
    goal = {"a": {"type": "door", "color": colour if named else None}, "b": None, "form": None}
    return {"width": 15, "agent": [x, y, direction], "objects": objects, "doors": [door], "goal": goal}
