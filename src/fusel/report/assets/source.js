// A source file, with the time and the kernels beside each line.

const KERNELS_ON_A_LINE = 3;

function drawSource({ name, total, hottest, lines }, followers) {
  const body = html("tbody");
  let hottestRow;
  lines.forEach(([number, text, time, share, kernels], index) => {
    if (index && number > lines[index - 1][0] + 1) {
      body.append(html("tr", { class: "gap" }, html("td", { colspan: 5 }, "⋯")));
    }
    const links = kernels.slice(0, KERNELS_ON_A_LINE).map((to) => [cell({ text: clipped(nodeAt(to).name, 18), to }), " "]);
    const others = kernels.length - KERNELS_ON_A_LINE;
    const listAll = () => findText(`${name}:${number}`);
    const row = html(
      "tr",
      { class: time && "timed" },
      html("td", { class: "number" }, time),
      html("td", {}, time && cell({ text: `${(share * 100).toFixed(1)}%`, bar: share / (hottest || 1) })),
      html("td", { class: "number quiet" }, String(number)),
      html("td", { class: "code" }, text),
      html("td", { class: "kernels" }, links, others > 0 && html("a", { onclick: listAll }, `+${grouped(others)}`)),
    );
    row.style.setProperty("--heat", `${(share / (hottest || 1)) * 22}%`);
    if (time && share === hottest) hottestRow ??= row;
    body.append(row);
  });
  const scrollOnce = () => {
    hottestRow?.scrollIntoView({ block: "nearest" });
    hottestRow = null;
  };
  followers.push({ follow: scrollOnce });
  const heading = html("h2", {}, name, " ", html("span", { class: "quiet" }, total));
  return html("section", {}, heading, html("div", { class: "card" }, html("table", { class: "source" }, body)));
}
