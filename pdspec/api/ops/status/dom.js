// Builds and updates elements. Text is only ever appended as text, and never parsed as markup.

export const NO_FIGURE = "–";

export function byId(id) {
  return document.getElementById(id);
}

export function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

// A live region is read out again whenever it is written, so equal text is left alone.
export function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

// Replaces only what differs, so that a selection and a screen reader's place outlast a poll.
export function setChildren(parent, children) {
  const previous = [...parent.childNodes];
  previous.slice(children.length).forEach(node => node.remove());
  children.forEach((child, index) => {
    const old = previous[index];
    if (!old) {
      parent.append(child);
    } else if (old.cloneNode().isEqualNode(child.cloneNode())) {
      setChildren(old, [...child.childNodes]);
    } else {
      old.replaceWith(child);
    }
  });
}

// A row is a list of cells, each a list of what it holds. A cell that is left out has no figure.
export function setRows(id, rows) {
  const labels = [...byId(id).closest("table").tHead.rows[0].cells].map(cell => cell.textContent);
  const makeRow = cells => labels.map((label, index) => {
    const cell = make("td", cells[index] ? "" : "empty", make("div", "", ...(cells[index] ?? [NO_FIGURE])));
    cell.dataset.label = label;
    return cell;
  });
  setChildren(byId(id), rows.map(cells => make("tr", "", ...makeRow(cells))));
}

// The parts of a bar. `amounts` has each one's size, by its class.
export function segments(amounts, total) {
  return Object.entries(amounts).map(([className, amount]) => {
    const segment = make("div", className);
    segment.style.width = `${total ? 100 * amount / total : 0}%`;
    return segment;
  });
}
