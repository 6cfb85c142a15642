// The table of slides. It sorts and filters all the rows, and draws a page of them at a time.
"use strict";

const PAGE_ROWS = 100;
const NATURAL_ORDER = new Intl.Collator(undefined, { numeric: true });

// A cell is text, or a number with its text.
function textOf(cell) {
  return Array.isArray(cell) ? cell[1] : cell;
}

function compareCells(first, second) {
  return Array.isArray(first) ? first[0] - second[0] : NATURAL_ORDER.compare(first, second);
}

class SlideList {
  constructor(table) {
    this.headings = table.headings;
    this.waiting = table.waiting;
    this.slides = table.rows.map((cells, index) => ({ id: table.ids[index], cells }));
    this.slidesById = new Map(this.slides.map((slide) => [slide.id, slide]));
    this.shown = [];
    this.firstRow = 0;

    byId("title").textContent = table.title;
    byId("about").textContent = table.about;
    byId("headings").replaceChildren(...this.headings.map((_, column) => this.heading(column)));
    byId("search").oninput = () => this.restart();
    byId("review-filter").onchange = () => this.restart();
    byId("earlier-rows").onclick = () => this.turnPage(-1);
    byId("later-rows").onclick = () => this.turnPage(1);
  }

  has(id) {
    return this.slidesById.has(id);
  }

  cell(id, heading) {
    return this.slidesById.get(id).cells[this.headings.indexOf(heading)] ?? "";
  }

  setReview(id, state) {
    this.slidesById.get(id).cells[this.headings.indexOf("Review")] = state;
  }

  // Filter the slides again, and draw the page of rows.
  update() {
    const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
    const review = byId("review-filter").value;
    this.shown = this.slides.filter((slide) => this.matches(slide, words, review));
    if (this.firstRow >= this.shown.length) {
      this.firstRow = 0;
    }
    const page = this.shown.slice(this.firstRow, this.firstRow + PAGE_ROWS);
    byId("rows").replaceChildren(...page.map((slide) => this.row(slide)));
    byId("earlier-rows").disabled = this.firstRow === 0;
    byId("later-rows").disabled = this.firstRow + PAGE_ROWS >= this.shown.length;
    byId("count").textContent = this.describeCount(page.length);
  }

  describeCount(rows) {
    const [first, last, shown, all, waiting] = [
      this.firstRow + 1,
      this.firstRow + rows,
      this.shown.length,
      this.slides.length,
      this.waiting,
    ].map((number) => number.toLocaleString("en"));
    let text = rows ? `Rows ${first} to ${last} of ${shown}` : "No rows";
    if (shown !== all) {
      text += `, chosen from ${all}`;
    }
    return this.waiting ? `${text}. Still to be run, and not listed: ${waiting}.` : `${text}.`;
  }

  matches(slide, words, review) {
    const state = this.cell(slide.id, "Review");
    const isSignedOff = state === "accepted" || state === "rejected";
    if (review && review !== (isSignedOff ? state : "open")) {
      return false;
    }
    if (!words.length) {
      return true;
    }
    const texts = slide.cells.filter((cell) => !Array.isArray(cell));
    const text = texts.join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  }

  restart() {
    this.firstRow = 0;
    this.update();
    byId("scroller").scrollTop = 0;
  }

  turnPage(step) {
    this.firstRow += step * PAGE_ROWS;
    this.update();
    byId("scroller").scrollTop = 0;
  }

  heading(column) {
    const isNumber = this.slides.some((slide) => Array.isArray(slide.cells[column]));
    const heading = element("th", "", isNumber ? "number" : "");
    const button = element("button", this.headings[column]);
    button.onclick = () => this.sortBy(heading, column);
    heading.append(button);
    return heading;
  }

  // Empty cells come last, in either direction.
  sortBy(heading, column) {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of byId("headings").children) {
      other.removeAttribute("aria-sort");
    }
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const filled = this.slides.filter((slide) => slide.cells[column]);
    const empty = this.slides.filter((slide) => !slide.cells[column]);
    filled.sort((first, second) => sign * compareCells(first.cells[column], second.cells[column]));
    this.slides = filled.concat(empty);
    this.restart();
  }

  row(slide) {
    const row = element("tr");
    const link = element("a", slide.cells[0]);
    link.href = `#${slide.id}`;
    row.insertCell().append(link);
    for (let column = 1; column < slide.cells.length; column++) {
      const cell = slide.cells[column];
      const isState = ["accepted", "rejected", "failed"].includes(cell);
      const style = Array.isArray(cell) ? "number" : "";
      row.append(element("td", textOf(cell), isState ? cell : style));
    }
    row.onclick = (event) => {
      if (event.target !== link) {
        link.click();
      }
    };
    return row;
  }
}
