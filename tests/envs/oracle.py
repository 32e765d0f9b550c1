"""Little-Zoo in plain Python, on strings and with explicit places. It shares no code with the package."""

from dataclasses import dataclass

KINDS = {
    "furniture": "door chair desk sofa bookshelf bed lamp table cupboard",
    "plant": "carrot potato berry onion tomato cucumber spinach broccoli lettuce",
    "herbivore": "cow elephant bison deer sheep giraffe goat horse rabbit",
    "carnivore": "lion jackal bobcat panthera coyote wolf leopard hyena tiger",
    "supply": "water",
}
KIND = {name: kind for kind, names in KINDS.items() for name in names.split()}
TRAIN = {name for names in KINDS.values() for name in names.split()[:6]}
FOOD = {"plant": "supply", "herbivore": "plant", "carnivore": "herbivore"}


@dataclass
class Thing:
    name: str
    place: int | str  # 0 to 3, "held" or "gone"
    grown: bool = False

    @property
    def shown(self):
        if self.grown or KIND[self.name] not in FOOD:
            return self.name
        return f"{self.name} seed" if KIND[self.name] == "plant" else f"baby {self.name}"

    def eats(self, other):
        edible = other.grown or other.name == "water"
        return not self.grown and edible and FOOD.get(KIND[self.name]) == KIND[other.name]


class Zoo:
    def __init__(self, goal):
        """`goal` reads "Grow cow: water, carrot, cow, door"."""
        self.task, scene = goal.split(": ")
        self.verb, self.target = self.task.split()
        self.things = [Thing(name, place) for place, name in enumerate(scene.split(", "))]
        self.place, self.steps = 4, 0
        grow_limit = {"plant": 6, "carnivore": 15}.get(KIND[self.target], 10)
        self.limit = 3 if self.verb == "Grasp" else grow_limit

    @property
    def ground(self):
        return [thing for thing in self.things if isinstance(thing.place, int)]

    @property
    def held(self):
        return [thing for thing in self.things if thing.place == "held"]

    @property
    def underfoot(self):
        return next((thing for thing in self.things if thing.place == self.place), None)

    @property
    def category(self):
        if all(thing.name != self.target for thing in self.things):
            return "impossible"
        if self.verb == "Grasp":
            return "grasp"
        needs, kind = set(), KIND[self.target]
        while kind in FOOD:
            needs.add(kind := FOOD[kind])
        present = {KIND[thing.name] for thing in self.things}
        return f"grow_{KIND[self.target]}" if needs and needs <= present else "impossible"

    @property
    def prompt(self):
        return (
            f"Goal: {self.task}\nYou see: {', '.join(thing.shown for thing in self.ground)}\n"
            f"You are standing on: {self.underfoot.shown if self.underfoot else 'nothing'}\n"
            f"Inventory ({len(self.held)}/2): {', '.join(thing.shown for thing in self.held) or 'empty'}\nAction: "
        )

    @property
    def actions(self):
        return ["Grasp", *(f"Go to {t.shown}" for t in self.ground), *(f"Release {t.shown}" for t in self.held)]

    def step(self, action):
        """Returns (success, truncated)."""
        below = self.underfoot
        if action.startswith("Go to"):
            self.place = next(thing.place for thing in self.ground if action == f"Go to {thing.shown}")
        elif action == "Grasp" and below and len(self.held) < 2:
            below.place = "held"
        elif action.startswith("Release") and below:
            held = next(thing for thing in self.held if action == f"Release {thing.shown}")
            for eater, food in ((held, below), (below, held)):
                if eater.eats(food):
                    eater.place, eater.grown, food.place = self.place, True, "gone"
                    break
        self.steps += 1
        achieved = self.held if self.verb == "Grasp" else [thing for thing in self.things if thing.grown]
        success = any(thing.name == self.target for thing in achieved)
        return success, not success and self.steps == self.limit
