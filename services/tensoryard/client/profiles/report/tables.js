// Tabs of sortable tables. A column is [heading, value of a row, format], with no format for text.
function drawTables(tables) {
  const filter = find("#tables input");
  const tabs = tables.map((table) => make("button", "", table.title));
  let table, sortBy, descending;

  function cell([, value, format], row) {
    if (!format) {
      const element = make("td", "text", shorten(value(row)));
      element.title = value(row);
      return element;
    }
    const element = make("td", format === formatShare ? "share" : "", format(value(row)));
    if (format === formatShare) element.style.setProperty("--share", formatShare(value(row)));
    return element;
  }

  function heading([title, , format], index) {
    const element = make("th", format ? "" : "text", make("button", "", title));
    if (index === sortBy) element.ariaSort = descending ? "descending" : "ascending";
    element.onclick = () => {
      descending = index === sortBy ? !descending : Boolean(format);
      sortBy = index;
      draw();
    };
    return element;
  }

  function draw() {
    const wanted = filter.value.toLowerCase();
    const texts = table.columns.filter((column) => !column[2]);
    const rows = table.rows.filter((row) =>
      texts.some(([, value]) => value(row).toLowerCase().includes(wanted)),
    );
    const [, value, format] = table.columns[sortBy];
    const compare = format
      ? (a, b) => value(a) - value(b)
      : (a, b) => shorten(value(a)).localeCompare(shorten(value(b)), "en", { numeric: true });
    rows.sort((a, b) => (descending ? compare(b, a) : compare(a, b)));
    find("thead").replaceChildren(make("tr", "", ...table.columns.map(heading)));
    find("tbody").replaceChildren(
      ...rows.map((row) => make("tr", "", ...table.columns.map((column) => cell(column, row)))),
    );
    const limit = table.omitted ? `, the longest. \`tensoryard profile convert\` has ${formatCount(table.omitted)} more` : "";
    find("#tables .note").textContent = `${formatCount(rows.length)} of ${formatCount(table.rows.length)} rows${limit}.`;
  }

  tabs.forEach((tab, index) => {
    tab.role = "tab";
    tab.onclick = () => {
      tabs.forEach((other) => (other.ariaSelected = other === tab));
      table = tables[index];
      sortBy = table.sortBy;
      descending = Boolean(table.columns[sortBy][2]);
      draw();
    };
  });
  filter.oninput = draw;
  find("tbody").onclick = (click) => click.target.closest("tr").classList.toggle("open");
  find("[role=tablist]").append(...tabs);
  tabs[0].click();
}
