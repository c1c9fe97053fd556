// The zoomable timeline, and the memory curves on the same axis. Times are in nanoseconds.
function drawTimeline({ window: asked, names, styles, tracks, memory }) {
  const ROW = 17, HEADER = 22, MAX_HEIGHT = 438, FOLDED_DEPTH = 3, NARROWEST = 20;
  const FONT = "11px Inter, system-ui, sans-serif";
  const axis = find(".axis"), canvas = find(".tracks"), curves = find("#memory canvas");
  const scroller = find("#timeline .scroller"), search = find("#timeline input");
  const theme = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
  const CURVES = ["compute", "copy", "communication", "launch", "input", "host"];
  // By style: a fill, and the colour of the label on it.
  const paints = () => ({
    kernel: [theme("compute"), "#fff"], device_op: [theme("compute"), "#fff"],
    copy: [theme("copy"), "#fff"], memset: [theme("copy"), "#fff"],
    communication: [theme("communication"), "#fff"], input: [theme("input"), "#fff"],
    step: ["#566079", "#fff"], runtime: [theme("launch"), "#1b2130"], op: ["#a9c2f5", "#1b2130"],
    annotation: ["#b4dfc8", "#1b2130"], python: ["#e6dcc3", "#1b2130"], other: ["#cdd2dc", "#1b2130"],
  });
  const labels = names.map(shorten);

  let first = Infinity, last = -Infinity, gutter, highlighted = null;
  for (const track of tracks) {
    let time = 0;
    track.starts = track.gaps.map((gap) => (time += gap));
    track.depth = 1;
    const reach = (start, duration, depth) => {
      [first, last] = [Math.min(first, start), Math.max(last, start + duration)];
      track.depth = Math.max(track.depth, depth + 1);
    };
    track.starts.forEach((start, i) => reach(start, track.durations[i], track.depths[i]));
    track.blocks.forEach((block) => reach(...block));
    track.folded = track.depth > FOLDED_DEPTH + 1;
  }
  [first, last] = [Math.max(first, asked[0]), Math.min(last, asked[1])];
  if (!(first < last)) [first, last] = [asked[0], asked[0] + NARROWEST];
  let from = first, to = last;
  const plotWidth = () => canvas.clientWidth - gutter;
  const xOf = (time) => gutter + ((time - from) / (to - from)) * plotWidth();
  const timeAt = (x) => from + ((x - gutter) / plotWidth()) * (to - from);

  function layOut() {
    let y = 0, process;
    for (const track of tracks) {
      track.opensProcess = track.process !== process;
      process = track.process;
      track.top = y += track.opensProcess ? HEADER : 0;
      track.rows = track.folded ? FOLDED_DEPTH : track.depth;
      y += track.rows * ROW + 5;
    }
    gutter = Math.min(200, scroller.clientWidth / 4);
    canvas.style.height = `${Math.min(y, MAX_HEIGHT)}px`;
    find(".spacer").style.height = `${Math.max(y - MAX_HEIGHT, 0)}px`;
    draw();
  }

  function clear(surface) {
    surface.width = surface.clientWidth * devicePixelRatio;
    surface.height = surface.clientHeight * devicePixelRatio;
    const pen = surface.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = FONT;
    pen.textBaseline = "middle";
    return pen;
  }

  function write(pen, text, x, y, room) {
    let shown = text.slice(0, room / 4);
    while (shown && pen.measureText(shown).width > room) shown = shown.slice(0, shown.length * 0.9);
    pen.fillText(shown.length < text.length ? `${shown.slice(0, -1)}…` : shown, x, y);
  }

  function ticks() {
    const rough = ((to - from) / plotWidth()) * 110, power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
    const [digits, unit] = step >= 1e9 ? [9, "s"] : [6, "ms"], found = [];
    const decimals = Math.max(0, Math.ceil(digits - Math.log10(step) - 1e-9));
    for (let time = Math.ceil(from / step) * step; time <= to && found.length < 99; time += step) {
      found.push([Math.round(xOf(time)), `${(time / 10 ** digits).toFixed(decimals)} ${unit}`]);
    }
    return found;
  }

  function drawEvents(pen, track, top, paint) {
    const right = canvas.clientWidth, scale = plotWidth() / (to - from), drawnTo = [];
    // Returns the box's left and width, unless it is out of sight or its pixel is taken.
    function box(start, duration, depth, fill) {
      if (depth >= track.rows || start > to || start + duration < from) return null;
      const left = Math.max(gutter + (start - from) * scale, gutter);
      const end = Math.min(gutter + (start + duration - from) * scale, right);
      if (end < drawnTo[depth] && end - left < 0.5) return null;
      const width = end - left > 3 ? end - left - 1 : Math.max(end - left, 0.5);
      drawnTo[depth] = left + width;
      pen.fillStyle = fill;
      pen.fillRect(left, top + depth * ROW, width, ROW - 1);
      return [left, width];
    }
    pen.globalAlpha = highlighted ? 0.08 : 0.35;
    for (const [start, duration, depth] of track.blocks) {
      box(start, duration, depth, paint[track.on_device ? "kernel" : "op"][0]);
    }
    drawnTo.length = 0;
    for (let i = 0; i < track.starts.length && track.starts[i] <= to; i++) {
      const [fill, ink] = paint[styles[track.styles[i]]], depth = track.depths[i];
      const lit = !highlighted || highlighted[track.names[i]];
      if (highlighted && lit) drawnTo[depth] = 0;
      pen.globalAlpha = lit ? 1 : 0.15;
      const [left, width] = box(track.starts[i], track.durations[i], depth, fill) ?? [];
      if (width > 36) {
        pen.fillStyle = ink;
        write(pen, labels[track.names[i]], left + 4, top + depth * ROW + ROW / 2, width - 8);
      }
    }
    pen.globalAlpha = 1;
  }

  function drawMemory() {
    const pen = clear(curves), floor = curves.clientHeight - 1;
    const peak = memory.reduce((most, curve) => Math.max(most, ...curve.bytes), 1);
    const yOf = (bytes) => floor - (bytes / peak) * (floor - 12);
    pen.font = `600 ${FONT}`;
    pen.fillStyle = theme("ink");
    pen.fillText("Memory in use", 0, 16);
    pen.font = FONT;
    memory.slice(0, 5).forEach((curve, index) => {
      pen.fillStyle = theme(CURVES[index]);
      pen.fillRect(0, 30 + index * 15, 8, 8);
      pen.fillStyle = theme("soft");
      const text = `${curve.name}: peak ${formatBytes(Math.max(...curve.bytes))}`;
      write(pen, text, 13, 35 + index * 15, gutter - 20);
    });
    pen.rect(gutter, 0, plotWidth(), floor + 1);
    pen.clip();
    const clampedX = (time) => Math.min(Math.max(xOf(time), 0), curves.clientWidth + 2);
    memory.forEach(({ time, bytes }, index) => {
      pen.beginPath();
      time.forEach((at, i) => {
        pen.lineTo(clampedX(at), yOf(bytes[i]));
        pen.lineTo(clampedX(time[i + 1] ?? Math.max(last, at)), yOf(bytes[i]));
      });
      pen.strokeStyle = pen.fillStyle = theme(CURVES[index % CURVES.length]);
      pen.lineWidth = 1.25;
      pen.stroke();
      pen.lineTo(clampedX(last), floor);
      pen.lineTo(clampedX(time[0]), floor);
      pen.globalAlpha = 0.14;
      pen.fill();
      pen.globalAlpha = 1;
    });
  }

  function draw() {
    const ruler = clear(axis), pen = clear(canvas), paint = paints();
    ruler.fillStyle = theme("soft");
    pen.fillStyle = theme("line");
    for (const [x, text] of ticks()) {
      if (x + ruler.measureText(text).width < axis.clientWidth) ruler.fillText(text, x, 12);
      pen.fillRect(x, 0, 1, canvas.clientHeight);
    }
    for (const track of tracks) {
      const top = track.top - scroller.scrollTop;
      if (top + track.rows * ROW < 0 || top - HEADER > canvas.clientHeight) continue;
      if (track.opensProcess) {
        pen.font = `600 ${FONT}`;
        pen.fillStyle = theme("ink");
        write(pen, track.process, 0, top - HEADER / 2 + 1, canvas.clientWidth);
        pen.font = FONT;
      }
      pen.fillStyle = theme("soft");
      if (track.depth > FOLDED_DEPTH + 1) pen.fillText(track.folded ? "▸" : "▾", 0, top + ROW / 2);
      write(pen, track.name, 12, top + ROW / 2, gutter - 20);
      drawEvents(pen, track, top, paint);
    }
    if (memory.length) drawMemory();
    find("#timeline output").value = `Showing ${formatTime((to - from) / 1e3)} from ${(from / 1e6).toFixed(3)} ms.`;
  }

  function show(start, span) {
    span = Math.min(Math.max(span, NARROWEST), last - first);
    from = Math.min(Math.max(start, first), last - span);
    to = from + span;
    draw();
  }

  function zoom(factor, pivot = (from + to) / 2) {
    factor = Math.max(factor, NARROWEST / (to - from));
    show(pivot - (pivot - from) * factor, (to - from) * factor);
  }

  const trackAt = (y) =>
    tracks.find((track) => y >= track.top - scroller.scrollTop && y < track.top - scroller.scrollTop + track.rows * ROW);

  function eventAt({ offsetX, offsetY }) {
    const track = trackAt(offsetY);
    if (!track || offsetX < gutter) return null;
    const depth = Math.floor((offsetY + scroller.scrollTop - track.top) / ROW), time = timeAt(offsetX);
    let best = null, nearest = (2 * (to - from)) / plotWidth();
    function consider(start, duration, level, describe) {
      const distance = Math.max(start - time, time - start - duration, 0);
      if (level === depth && distance <= nearest) [nearest, best] = [distance, { start, duration, describe }];
    }
    for (const [start, duration, level, count] of track.blocks) {
      consider(start, duration, level, () => [`${formatCount(count)} short events`]);
    }
    track.starts.forEach((start, i) =>
      consider(start, track.durations[i], track.depths[i], () =>
        track.ops[i] >= 0 ? [names[track.names[i]], `launched by ${names[track.ops[i]]}`] : [names[track.names[i]]],
      ),
    );
    return best;
  }

  let grabbed = null, hovered;
  canvas.onpointerdown = (pointer) => {
    if (pointer.offsetX >= gutter) {
      grabbed = timeAt(pointer.offsetX);
      canvas.setPointerCapture(pointer.pointerId);
    } else if (trackAt(pointer.offsetY)?.depth > FOLDED_DEPTH + 1) {
      trackAt(pointer.offsetY).folded ^= true;
      layOut();
    }
  };
  canvas.onpointerup = canvas.onpointercancel = () => (grabbed = null);
  canvas.onpointermove = (pointer) => {
    hovered = pointer.offsetX;
    const event = grabbed === null && eventAt(pointer);
    const when = event && `${formatTime(event.duration / 1e3)}, at ${(event.start / 1e6).toFixed(3)} ms`;
    showTip(pointer, ...(event ? [...event.describe(), when] : []));
    if (grabbed !== null) show(from + grabbed - timeAt(pointer.offsetX), to - from);
  };
  canvas.onpointerleave = curves.onpointerleave = (pointer) => {
    hovered = undefined;
    showTip(pointer);
  };
  canvas.ondblclick = (pointer) => {
    const event = eventAt(pointer);
    if (event) show(event.start - event.duration / 10, event.duration * 1.2);
  };
  curves.onpointermove = (pointer) => {
    const at = timeAt(pointer.offsetX);
    const level = ({ time, bytes }) => bytes[time.findLastIndex((each) => each <= at)] ?? 0;
    const lines = memory.slice(0, 16).map((curve) => `${curve.name}: ${formatBytes(level(curve))}`);
    showTip(pointer, ...(pointer.offsetX < gutter ? [] : [`${(at / 1e6).toFixed(3)} ms`, ...lines]));
  };
  for (const surface of [axis, canvas, curves]) {
    surface.addEventListener("wheel", (wheel) => {
      if (wheel.ctrlKey || wheel.metaKey) zoom(Math.exp(Math.max(-50, Math.min(50, wheel.deltaY)) / 100), timeAt(wheel.offsetX));
      else if (Math.abs(wheel.deltaX) > Math.abs(wheel.deltaY)) show(timeAt(gutter + wheel.deltaX), to - from);
      else return;
      wheel.preventDefault();
    }, { passive: false });
  }
  addEventListener("keydown", (key) => {
    if (key.target.matches("input") || key.ctrlKey || key.metaKey) return;
    const pivot = hovered >= gutter ? timeAt(hovered) : undefined, span = to - from;
    if (key.key === "w" || key.key === "s") zoom(key.key === "w" ? 0.7 : 1 / 0.7, pivot);
    if (key.key === "a" || key.key === "d") show(from + (key.key === "a" ? -span : span) / 8, span);
  });
  for (const button of document.querySelectorAll("[data-zoom]")) {
    button.onclick = () => (Number(button.dataset.zoom) ? zoom(button.dataset.zoom) : show(first, Infinity));
  }
  search.oninput = () => {
    const wanted = search.value.toLowerCase();
    highlighted = wanted ? names.map((name) => name.toLowerCase().includes(wanted)) : null;
    draw();
  };
  scroller.onscroll = draw;
  matchMedia("(prefers-color-scheme: dark)").onchange = draw;
  find("#memory").hidden = !memory.length;
  layOut();
  // A notebook lays its frame out after the script has run.
  new ResizeObserver(() => requestAnimationFrame(layOut)).observe(axis);
}
