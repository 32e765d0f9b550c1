"""The objects' indices, kinds and labels."""

import numpy as np

# The food chain is in order, so that each kind that grows eats the kind before it.
SUPPLY, PLANT, HERBIVORE, CARNIVORE, FURNITURE = range(5)

_TRAIN = {
    FURNITURE: "door chair desk sofa bookshelf bed",
    PLANT: "carrot potato berry onion tomato cucumber",
    HERBIVORE: "cow elephant bison deer sheep giraffe",
    CARNIVORE: "lion jackal bobcat panthera coyote wolf",
    SUPPLY: "water",
}
_TEST = {
    FURNITURE: "lamp table cupboard",
    PLANT: "spinach broccoli lettuce",
    HERBIVORE: "goat horse rabbit",
    CARNIVORE: "leopard hyena tiger",
}
_UNGROWN = {PLANT: "{} seed", HERBIVORE: "baby {}", CARNIVORE: "baby {}"}

# Train objects are numbered first, which makes the train space a plain product of ranges.
_KINDS = {name: kind for group in (_TRAIN, _TEST) for kind, names in group.items() for name in names.split()}
_FIRST_SHOWN = [_UNGROWN.get(kind, "{}").format(name) for name, kind in _KINDS.items()]

NAMES = tuple(_KINDS)
TRAIN_OBJECTS = sum(len(names.split()) for names in _TRAIN.values())
KIND = np.array(list(_KINDS.values()), np.int32)

# Every way to show an object. The bare names come first, so a grown object's label is its own number.
LABELS = tuple(dict.fromkeys([*NAMES, *_FIRST_SHOWN]))
FIRST_LABEL = np.array([LABELS.index(label) for label in _FIRST_SHOWN], np.int32)
