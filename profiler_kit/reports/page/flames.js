const ROW = 18;
const AXIS = 22;
const LANE_TITLE = 22;
const ALL_ELSE = "all else";
const HUES = {
  "range in forward": 215, "range in backward": 28, "range in update": 155, "range in data": 270,
  convolution: 195, matmul: 250, attention: 300, normalization: 50, elementwise: 100, optimizer: 165,
  communication: 0, "layout copies": 335, "dtype casts": 315, copies: 350, transfers: 75, "compiled kernels": 180,
};

function colour(kind, lightness = 72) {
  if (kind === "another step") return "rgb(128 128 128 / 0.3)";
  return `hsl(${HUES[kind] ?? 220} ${kind in HUES ? 62 : 10}% ${lightness}%)`;
}

function legendName(kind) {
  return kind in HUES || kind === "another step" ? kind.replace("range in ", "") : ALL_ELSE;
}

function drawLegend(root, kinds, find) {
  const named = kinds.filter(kind => legendName(kind) !== ALL_ELSE);
  for (const kind of [...named, ...(named.length < kinds.length ? [ALL_ELSE] : [])]) {
    const entry = root.appendChild(document.createElement("button"));
    entry.appendChild(document.createElement("i")).style.background = colour(kind);
    entry.append(legendName(kind));
    entry.addEventListener("click", () => find(legendName(kind)));
  }
}

function timeText(us) {
  return us >= 1000 ? `${+(us / 1000).toPrecision(4)} ms` : `${+us.toPrecision(3)} µs`;
}

function mountFlames(root) {
  const { us, lanes, words } = JSON.parse(root.querySelector("script").textContent);
  const canvas = root.querySelector("canvas");
  const pen = canvas.getContext("2d");
  const whole = Math.max(us, 1);
  const details = root.querySelector("output"), search = root.querySelector("input");
  const slices = lanes.flatMap(lane => lane.slices);
  let from = 0, span = whole, picked = null, found = null, hit = null, height = AXIS;
  for (const lane of lanes) {
    lane.top = height + LANE_TITLE;
    height = lane.top + ROW * (1 + lane.slices.reduce((deepest, slice) => Math.max(deepest, slice[2]), 0)) + 6;
  }
  canvas.style.height = `${height}px`;
  const topOf = new Map(lanes.flatMap(lane => lane.slices.map(slice => [slice, lane.top + slice[2] * ROW])));
  drawLegend(root.querySelector(".legend"), [...new Set(slices.map(slice => words[slice[4]]))], text => {
    search.value = search.value === text ? "" : text;
    find();
  });

  function draw() {
    const width = canvas.clientWidth, scale = width / span, ink = getComputedStyle(canvas).color;
    if (!width) return;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    pen.fillStyle = ink;
    const power = 10 ** Math.floor(Math.log10(100 / scale));
    const tick = [1, 2, 5, 10].map(factor => factor * power).find(step => step * scale >= 100);
    for (let at = Math.ceil(from / tick) * tick; at < from + span; at += tick) {
      pen.fillRect((at - from) * scale, 4, 1, 14);
      pen.fillText(`${+(at / 1000).toPrecision(9)} ms`, (at - from) * scale + 4, 15);
    }
    for (const lane of lanes) {
      pen.globalAlpha = 1;
      pen.fillStyle = pen.strokeStyle = ink;
      pen.fillText(lane.name, 4, lane.top - 6);
      for (const slice of lane.slices) {
        const [start, length, depth, name, kind] = slice;
        if (!isInView(slice)) continue;
        const left = Math.max(0, (start - from) * scale), top = lane.top + depth * ROW;
        const size = Math.max(0.4, Math.min(width, (start + length - from) * scale) - left - 0.5);
        pen.globalAlpha = !found || found.has(slice) ? 1 : 0.2;
        pen.fillStyle = colour(words[kind], slice === picked ? 88 : 72);
        pen.fillRect(left, top, found?.has(slice) ? Math.max(2, size) : size, ROW - 1);
        if (slice === picked) pen.strokeRect(left, top, size, ROW - 1);
        if (size > 28) {
          pen.fillStyle = words[kind] === "another step" ? ink : "#14171c";
          const label = words[name].replace(/^(aten::|module: |void )/, "");
          pen.fillText(label.slice(0, (size - 6) / 6), left + 3, top + 12, size - 6);
        }
      }
    }
  }

  function show(start, length) {
    span = Math.min(whole, Math.max(1, length));
    from = Math.min(whole - span, Math.max(0, start));
    Object.assign(canvas.dataset, { from, span });
    draw();
  }

  function zoom(factor, around) {
    show(from + span * around * (1 - factor), span * factor);
  }

  function isInView([start, length]) {
    return start <= from + span && start + length >= from;
  }

  // For buttons and keys, which have no pointer to zoom around. One that the user has panned away from is let go.
  function zoomOnSelection(factor) {
    const slice = [picked, hit, ...found ?? []].find(each => each && isInView(each));
    if (!slice) return zoom(factor, 0.5);
    const middle = (Math.max(from, slice[0]) + Math.min(from + span, slice[0] + slice[1])) / 2;
    show(middle - span * factor / 2, span * factor);
    select(slice);
  }

  function pick(event) {
    const pixel = span / canvas.clientWidth, at = from + event.offsetX * pixel;
    const lane = lanes.findLast(each => each.top <= event.offsetY);
    const depth = lane && Math.floor((event.offsetY - lane.top) / ROW);
    select(lane?.slices.find(([start, length, level]) => level === depth && start - pixel <= at && at <= start + length + pixel), event.offsetX);
  }

  function select(slice, x) {
    picked = slice;
    details.hidden = !slice;
    if (slice) {
      const [start, length, , name, kind, more] = slice;
      if (!isInView(slice)) show(start - span / 4, span);
      details.textContent = `${words[name]}: ${timeText(length)} from ${timeText(start)} (${words[kind]})\n${words[more]}`.trim();
      x ??= Math.max(0, (start - from) * canvas.clientWidth / span);
      details.style.left = "0";
      details.style.left = `${Math.max(0, Math.min(x + 8, canvas.clientWidth - details.offsetWidth))}px`;
      details.style.top = `${canvas.offsetTop + topOf.get(slice) + ROW + 4}px`;
    }
    draw();
  }

  function zoomToPicked() {
    if (!picked) return;
    show(picked[0] - picked[1] / 20, picked[1] * 1.1);
    select(picked);
  }

  function fit() {
    show(0, whole);
    select(picked);
  }

  // Along its row, or to the nearest slice of the row above or below.
  function neighbour(key) {
    if (!picked) return slices.find(([start, length]) => start + length >= from);
    const rows = [...new Set(topOf.values())].sort((a, b) => a - b);
    const top = rows[rows.indexOf(topOf.get(picked)) + ({ ArrowUp: -1, ArrowDown: 1 }[key] ?? 0)];
    const row = slices.filter(slice => topOf.get(slice) === top);
    if (top === topOf.get(picked)) return row[row.indexOf(picked) + (key === "ArrowLeft" ? -1 : 1)];
    return row.find(([start, length]) => start + length > picked[0]) ?? row.at(-1);
  }

  // Every word must occur, so that a table's "aten::mm 8x32, 32x4" can be pasted. A long cell ends in dots.
  function find() {
    const terms = search.value.toLowerCase().replace(/\.\.\.$/, "").split(/[\s,]+/).filter(Boolean);
    const matches = ([, , , name, kind, more]) => {
      const text = `${words[name]} ${words[kind]} ${legendName(words[kind])} ${words[more]}`.toLowerCase();
      return terms.every(term => text.includes(term));
    };
    const all = terms.length ? slices.filter(matches) : [];
    found = terms.length ? new Set(all) : null;
    hit = null;
    const next = all.length ? " Enter goes to the next." : "";
    root.querySelector("[role=status]").textContent = found ? `${all.length} found.${next}` : "";
    select(all.some(isInView) ? null : all[0]);
  }

  search.addEventListener("input", find);
  search.addEventListener("keydown", event => {
    const all = [...found ?? []];
    if (event.key === "Enter" && all.length) select(hit = all[(all.indexOf(hit) + 1) % all.length]);
  });

  let dragX = null;
  canvas.addEventListener("pointerdown", event => {
    dragX = event.clientX;
    canvas.setPointerCapture(event.pointerId);
    pick(event);
  });
  canvas.addEventListener("lostpointercapture", () => { dragX = null; });
  canvas.addEventListener("pointermove", event => {
    if (dragX === null) return pick(event);
    show(from + (dragX - event.clientX) * span / canvas.clientWidth, span);
    dragX = event.clientX;
  });
  canvas.addEventListener("dblclick", zoomToPicked);
  canvas.addEventListener("pointerleave", event => event.pointerType === "mouse" && select(null));
  canvas.addEventListener("wheel", event => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(Math.exp(Math.max(-0.5, Math.min(0.5, event.deltaY / 100))), event.offsetX / canvas.clientWidth);
  }, { passive: false });
  canvas.addEventListener("keydown", event => {
    const pan = { ArrowLeft: -0.2, ArrowRight: 0.2 }[event.key], factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
    if (factor) zoomOnSelection(factor);
    else if (pan && event.shiftKey) show(from + pan * span, span);
    else if (event.key.startsWith("Arrow")) select(neighbour(event.key) ?? picked);
    else if (event.key === "Enter") zoomToPicked();
    else if (event.key === "Escape") select(null);
    else return;
    event.preventDefault();
  });
  for (const button of root.querySelectorAll("[data-zoom]")) {
    button.addEventListener("click", () => +button.dataset.zoom ? zoomOnSelection(+button.dataset.zoom) : fit());
  }
  new ResizeObserver(draw).observe(canvas);
  addEventListener("themechange", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  show(0, whole);
}

document.querySelectorAll(".flames").forEach(mountFlames);
