// The roofline, and the arena over time.

const CHART = { width: 1000, height: 380, left: 76, right: 980, top: 20, bottom: 332 };

function scale(low, high, start, end, transform = (value) => value) {
  const [from, to] = [transform(low), transform(high)];
  return (value) => start + ((transform(value) - from) / (to - from)) * (end - start);
}

// Each axis has a title, a scale, the values of its ticks and the way to write one.
function chart(across, up, ...content) {
  const { width, height, left, right, top, bottom } = CHART;
  const columns = across.ticks.map((value) => [
    svg("line", { x1: across.at(value), x2: across.at(value), y1: top, y2: bottom, class: "grid" }),
    svg("text", { x: across.at(value), y: bottom + 17, class: "tick middle" }, across.write(value)),
  ]);
  const rows = up.ticks.map((value) => [
    svg("line", { x1: left, x2: right, y1: up.at(value), y2: up.at(value), class: "grid" }),
    svg("text", { x: left - 8, y: up.at(value) + 4, class: "tick end" }, up.write(value)),
  ]);
  const titles = [
    svg("text", { x: (left + right) / 2, y: height - 8, class: "middle" }, across.title),
    svg("text", { transform: `translate(14,${(top + bottom) / 2}) rotate(-90)`, class: "middle" }, up.title),
  ];
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}` }, columns, rows, titles, content);
  return html("div", { class: "chart card" }, picture);
}

function logarithmicAxis(title, values, start, end) {
  const [low, high] = [Math.min(...values) / 2, Math.max(...values) * 2.5];
  const [first, last] = [Math.ceil(Math.log10(low)), Math.floor(Math.log10(high))];
  const ticks = Array.from({ length: last - first + 1 }, (_, index) => +`1e${first + index}`);
  return { title, ticks, low, at: scale(low, high, start, end, Math.log10), write: String };
}

function linearAxis(title, high, start, end, write) {
  const step = 2 ** Math.max(0, Math.ceil(Math.log2(high / 8)));
  const ticks = Array.from({ length: Math.floor(high / step) + 1 }, (_, index) => index * step);
  return { title, ticks, at: scale(0, high, start, end), write };
}

function rounded(value) {
  return grouped(+value.toPrecision(3));
}

function byteSize(count) {
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), 4);
  return `${rounded(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function drawRoofline({ gflops, cache_gbytes, memory_gbytes, points }) {
  const { left, right, top, bottom } = CHART;
  const [intensities, rates, shares] = [1, 2, 3].map((column) => points.map((point) => point[column]));
  const ridges = [gflops / cache_gbytes / 16, (gflops / memory_gbytes) * 2];
  const across = logarithmicAxis("FLOPs for each byte", [...ridges, ...intensities], left, right);
  const up = logarithmicAxis("GFLOP/s", [gflops, across.low * memory_gbytes, ...rates], bottom, top);
  const ceiling = up.at(gflops);
  const peak = `arithmetic: ${rounded(gflops)} GFLOP/s`;
  const labels = [svg("text", { x: right - 6, y: ceiling - 18, class: "label end" }, peak)];
  const roof = (name, gbytes, look) => {
    const [foot, ridge] = [up.at(across.low * gbytes), across.at(gflops / gbytes)];
    const outline = `M${left},${foot}L${ridge},${ceiling}H${right}`;
    const degrees = (Math.atan2(ceiling - foot, ridge - left) * 180) / Math.PI;
    const along = { x: 12, y: -7, transform: `translate(${left},${foot}) rotate(${degrees})` };
    labels.push(svg("text", { ...along, class: "label" }, `${name}: ${rounded(gbytes)} GB/s`));
    return [
      svg("path", { d: `${outline}V${bottom}H${left}Z`, class: "under" }),
      svg("path", { d: outline, class: look }),
    ];
  };
  const largest = Math.max(...shares);
  const circles = points.map(([address, intensity, rate, share]) => {
    const { name, op, colour } = nodeAt(address);
    const tip = `${name}: ${op}\n${rounded(rate)} GFLOP/s, ${(share * 100).toFixed(1)}% of the time`;
    const place = { cx: across.at(intensity), cy: up.at(rate), r: Math.max(3.5, 14 * Math.sqrt(share / largest)) };
    return svg("circle", { ...place, class: "mark", colour, ...selecting(address) }, svg("title", {}, tip));
  });
  return chart(
    across,
    up,
    roof("cache", cache_gbytes, "limit"),
    roof("main memory", memory_gbytes, "line"),
    circles,
    labels,
  );
}

function drawArena({ byte_size, live_bytes, buffers, peak }) {
  const { left, right, top, bottom } = CHART;
  const across = linearAxis("Step of the schedule", live_bytes.length, left, right, grouped);
  const up = linearAxis("", byte_size * 1.08, bottom, top, byteSize);
  const boxes = buffers.map(([first, last, offset, count, writer]) => {
    const { name, colour } = writer ? nodeAt(writer) : { name: "a copy" };
    const [x, y] = [across.at(first), up.at(offset + count)];
    const place = { x, y, width: across.at(last + 1) - x, height: Math.max(0.5, up.at(offset) - y) };
    const tip = svg("title", {}, `${name}: ${byteSize(count)}, steps ${first} to ${last}`);
    return svg("rect", { ...place, class: "mark", colour, ...selecting(writer) }, tip);
  });
  const steps = live_bytes.map((count, step) =>
    count === live_bytes[step - 1] ? "" : `H${across.at(step).toFixed(1)}V${up.at(count).toFixed(1)}`,
  );
  const ceiling = up.at(byte_size);
  const [peakAt, isLate] = [across.at(peak + 0.5), peak > live_bytes.length / 2];
  return chart(
    across,
    up,
    boxes,
    svg("path", { d: `M${left},${bottom}${steps.join("")}H${right}`, class: "line" }),
    svg("line", { x1: left, x2: right, y1: ceiling, y2: ceiling, class: "limit" }),
    svg("text", { x: right - 6, y: ceiling - 7, class: "label end" }, `arena: ${byteSize(byte_size)}`),
    svg("path", { d: `M${left + 8},${ceiling - 11}h22`, class: "line" }),
    svg("text", { x: left + 36, y: ceiling - 7, class: "label" }, "bytes alive"),
    svg("line", { x1: peakAt, x2: peakAt, y1: ceiling, y2: bottom, class: "peak" }),
    svg("circle", { cx: peakAt, cy: up.at(live_bytes[peak]), r: 4, class: "peak" }),
    svg(
      "text",
      { x: peakAt + (isLate ? -8 : 8), y: up.at(live_bytes[peak]) + 16, class: `label ${isLate ? "end" : ""}` },
      `peak: ${byteSize(live_bytes[peak])}`,
    ),
  );
}
