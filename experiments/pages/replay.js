// Steps through the world in #world. Its text only ever goes into textContent.
(() => {
  const world = JSON.parse(document.getElementById("world").textContent);
  const [map, list, slider, caption, play] = ["svg", "ol", "input", "output", "[data-play]"].map((name) =>
    document.querySelector(`#replay ${name}`),
  );
  const SIZE = 20;
  const last = world.frames.length - 1;
  let timer = null;

  function add(parent, tag, attributes = {}, text = "") {
    const element = document.createElementNS(parent.namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
    return parent.appendChild(element);
  }

  const centre = ([row, column]) => [SIZE * (column + 0.5), SIZE * (row + 0.5)];

  function drawMap() {
    map.setAttribute("viewBox", `0 0 ${SIZE * world.map[0].length} ${SIZE * world.map.length}`);
    const [row, column] = world.places.find((place) => place.name === world.haven).cell;
    const kinds = { "#": "wall", ".": "street", [world.map[row][column]]: "haven" };
    world.map.forEach((line, y) =>
      [...line].forEach((mark, x) =>
        add(map, "rect", { x: SIZE * x, y: SIZE * y, width: SIZE, height: SIZE, class: kinds[mark] ?? "place" }),
      ),
    );
    for (const place of world.places) {
      const [x, y] = centre(place.cell);
      add(map, "text", { x, y: y - SIZE }, place.name);
    }
    return add(map, "g");
  }

  // A thought is shown until the next of its kind, with the step at which it came.
  function latest(step, who, name) {
    const at = world.frames.findLastIndex((frame, number) => number <= step && name in frame.people[who]);
    return at < 0 ? null : `${world.frames[at].people[who][name]} (step ${at})`;
  }

  function show(step) {
    const frame = world.frames[step];
    slider.value = step;
    caption.textContent = `Step ${step} of ${last}: ${frame.people.filter((one) => one.alive).length} alive`;
    pieces.replaceChildren();
    list.replaceChildren();
    for (const [x, y] of frame.zombies.map(centre)) {
      add(pieces, "rect", { x: x - 6, y: y - 6, width: 12, height: 12, class: "zombie" });
    }
    frame.people.forEach((person, who) => {
      const [x, y] = centre(person.cell);
      const state = person.alive ? "person" : "dead";
      add(pieces, "circle", { cx: x, cy: y, r: 8, class: state });
      add(pieces, "text", { x, y, class: "number" }, who + 1);
      const item = add(list, "li", { class: state });
      add(item, "b", {}, person.action ?? (person.success ? "Reached the goal" : person.alive ? "Failed" : "Dead"));
      for (const name of ["heard", "insight", "score", "question", "answer"]) {
        const text = latest(step, who, name);
        if (text) add(item, "small", {}, `${name}: ${text}`);
      }
    });
  }

  function move(by) {
    show(Math.min(Math.max(Number(slider.value) + by, 0), last));
    if (timer && Number(slider.value) === last) toggle();
  }

  function toggle() {
    if (!timer && Number(slider.value) === last) show(0);
    timer = timer ? clearInterval(timer) : setInterval(() => move(1), 200);
    play.textContent = timer ? "Pause" : "Play";
  }

  const pieces = drawMap();
  slider.max = last;
  slider.oninput = () => move(0);
  play.onclick = toggle;
  for (const button of document.querySelectorAll("#replay [data-move]")) {
    button.onclick = () => move(Number(button.dataset.move));
  }
  show(0);
})();
