// One slide: its pixels and maps, what the result says, and its review.
"use strict";

const CLOSEST_ZOOM = 2;
const LONGEST_SCALE_PX = 180;

class SlidePage {
  constructor(list) {
    this.list = list;
    this.id = null;
    this.slide = null;
    this.map = null;
    this.chosenMap = null; // It carries over from slide to slide, as the opacity does.
    this.opacity = null;
    this.drafts = new Map(); // Comments that were typed and not sent, by slide.

    byId("previous").onclick = () => this.step(-1);
    byId("next").onclick = () => this.step(1);
    byId("map-choice").onchange = () => {
      this.chosenMap = this.slide.maps[byId("map-choice").selectedIndex].title;
      this.showMap();
    };
    byId("opacity").oninput = () => {
      this.opacity = Number(byId("opacity").value);
      this.restyle();
    };
    byId("is-shown").onchange = () => this.restyle();
    byId("comment").oninput = () => this.drafts.set(this.id, byId("comment").value);
    byId("accept").onclick = () => this.sendReview("accepted");
    byId("reject").onclick = () => this.sendReview("rejected");
    byId("add-comment").onclick = () => this.sendReview(null);
    document.addEventListener("keydown", (event) => this.onKey(event));
  }

  async open(id) {
    this.close();
    this.id = id;
    this.showName();
    const asked = (this.asked = load(`slides/${id}/slide`));
    const slide = await asked.catch((error) => ({ error: error.message }));
    if (asked !== this.asked) {
      return; // The user has gone on.
    }
    byId("answer").textContent = slide.error ?? slide.answer;
    byId("answer").className = slide.error ? "failed" : "";
    if (!slide.error) {
      this.slide = slide;
      this.showFindings();
      this.showReviews(slide);
      this.showPixels();
    }
  }

  close() {
    this.map?.remove();
    this.id = this.slide = this.map = this.mapLayer = this.asked = null;
    byId("findings").hidden = byId("review").hidden = true;
    byId("scale").textContent = "";
  }

  place() {
    return this.list.shown.findIndex((slide) => slide.id === this.id);
  }

  step(direction) {
    const neighbour = this.list.shown[this.place() + direction];
    if (neighbour) {
      location.hash = neighbour.id;
    }
  }

  onKey(event) {
    const isTyping = event.target.matches("textarea, select, #reviewer");
    if (!this.id || isTyping || event.ctrlKey || event.metaKey || event.altKey) {
      return;
    }
    const buttons = { h: "is-shown", n: "next", p: "previous" };
    byId(buttons[event.key.toLowerCase()])?.click();
  }

  showName() {
    const patient = this.list.cell(this.id, "Patient");
    const place = this.place();
    const count = this.list.shown.length;
    byId("name").textContent = this.list.cell(this.id, "Slide");
    byId("patient").textContent = patient && `Patient ${patient}`;
    byId("answer").textContent = "Opening…";
    byId("answer").className = "soft";
    byId("place").textContent = place < 0 ? "" : `${place + 1} of ${count}`;
    byId("previous").disabled = place <= 0;
    byId("next").disabled = place + 1 >= count;
    byId("comment").value = this.drafts.get(this.id) ?? "";
  }

  showFindings() {
    const { details, warnings, maps, key, remarks, opacity } = this.slide;
    byId("findings").hidden = false;
    byId("details").textContent = details;
    byId("warnings").replaceChildren(...warnings.map((warning) => element("li", warning)));
    byId("remarks").textContent = remarks.join("\n");
    byId("key").hidden = !key;
    byId("key-title").textContent = key?.title;
    byId("key-rows").replaceChildren(...(key?.entries ?? []).map(keyRow));

    const chosen = maps.findIndex((map) => map.title === this.chosenMap);
    const first = maps.findIndex((map) => map.isFirst);
    byId("map-controls").hidden = !maps.length;
    byId("map-choice").replaceChildren(...maps.map((map) => element("option", map.title)));
    byId("map-choice").selectedIndex = chosen >= 0 ? chosen : Math.max(first, 0);
    this.opacity ??= opacity;
    byId("opacity").value = this.opacity;
  }

  showPixels() {
    const slide = this.slide;
    const world = (this.world = new World(slide));
    const map = (this.map = L.map("map", {
      crs: world.crs,
      minZoom: -30,
      maxZoom: CLOSEST_ZOOM,
      zoomSnap: 0.25,
      attributionControl: false,
      fadeAnimation: false,
    }));
    map.fitBounds(world.boundsOf(slide.frame), { padding: [10, 10] });
    const wholeZoom = map.getBoundsZoom(world.boundsOf(slide.bounds));
    const outlinedZoom = slide.nuclei ? -slide.nuclei.level : Infinity;
    map.setMinZoom(Math.min(wholeZoom, outlinedZoom) - 1);
    map.on("zoomend", () => this.restyle());

    this.add(pictureLayer(world, `${slide.files}/thumbnail.jpg`, slide.thumbnail, { zIndex: 1 }));
    if (slide.levels) {
      this.add(slideLayer(world, slide));
    }
    this.overlays = slide.outlines.map((outline) => outlineLayer(world, outline));
    if (slide.unexamined) {
      const address = `${slide.files}/unexamined.png`;
      this.overlays.push(pictureLayer(world, address, slide.unexamined, { zIndex: 4 }, hatch));
    }
    if (slide.nuclei) {
      this.overlays.push(nucleiLayer(world, slide));
    }
    this.overlays.forEach((layer) => this.add(layer));
    this.showMap();
  }

  // A missing square would pass for glass, or for tissue in which nothing was found.
  add(layer) {
    const map = this.map;
    layer.on("tileerror", () => {
      if (map === this.map) {
        showFault("Part of the picture could not be loaded. Load the page again.");
      }
    });
    return layer.addTo(map);
  }

  showMap() {
    const number = byId("map-choice").selectedIndex;
    const shown = this.slide.maps[number];
    this.mapLayer?.remove();
    if (shown) {
      const address = `${this.slide.files}/map-${number}.png`;
      this.mapLayer = this.add(pictureLayer(this.world, address, shown.box, { zIndex: 3 }));
    }
    if (shown?.ramp) {
      byId("ramp-colours").style.background = `linear-gradient(to right, ${shown.ramp.join()})`;
      byId("ramp-low").textContent = shown.caption.low;
      byId("ramp-high").textContent = shown.caption.high;
      byId("ramp-note").textContent = shown.caption.note;
    }
    this.restyle();
  }

  // Follow the zoom, the opacity and the tick box.
  restyle() {
    if (!this.map) {
      return;
    }
    const isShown = byId("is-shown").checked;
    const nuclei = this.slide.nuclei;
    const showsNuclei = nuclei && Math.round(this.map.getZoom()) >= -nuclei.level;
    this.mapLayer?.setOpacity(isShown && !showsNuclei ? this.opacity : 0);
    byId("ramp").hidden = showsNuclei || !this.slide.maps[byId("map-choice").selectedIndex]?.ramp;
    for (const layer of this.overlays) {
      if (isShown) {
        layer.addTo(this.map);
      } else {
        layer.remove();
      }
    }
    showScale(this.slide.mpp, this.map.getZoom());
  }

  showReviews({ review, reviews }) {
    this.list.setReview(this.id, review);
    byId("review").hidden = !this.slide.canReview;
    byId("review-state").textContent = review || "none yet";
    byId("review-state").className = review;
    byId("reviews").replaceChildren(...reviews.map(reviewItem));
  }

  async sendReview(decision) {
    const { id, slide } = this;
    const review = { decision, comment: byId("comment").value, reviewer: byId("reviewer").value };
    const buttons = byId("review").querySelectorAll("button");
    buttons.forEach((button) => (button.disabled = true));
    try {
      const state = await ask(`${slide.files}/review`, {
        method: "POST",
        headers: { "Content-Type": "application/json" },
        referrerPolicy: "same-origin",
        body: JSON.stringify(review),
      });
      showFault("");
      this.drafts.delete(id);
      this.list.setReview(id, state.review);
      if (slide === this.slide) {
        byId("comment").value = "";
        this.showReviews(state);
      } else if (!this.id) {
        this.list.update();
      }
    } catch (error) {
      showFault(`The review of ${this.list.cell(id, "Slide")} was not saved. ${error.message}`);
    } finally {
      buttons.forEach((button) => (button.disabled = false));
    }
  }
}

function keyRow(entry) {
  const swatch = element("i", "", entry.isHatched ? "swatch hatched" : "swatch");
  if (!entry.isHatched) {
    swatch.style.background = entry.colour;
  }
  const row = element("tr");
  row.insertCell().append(swatch, entry.name);
  row.append(element("td", entry.figure, "number"));
  return row;
}

function reviewItem({ decision, comment, reviewer, time, isOutdated }) {
  const when = new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const facts = [reviewer, when, isOutdated && "of an earlier result"].filter(Boolean);
  const item = element("li");
  item.append(element("b", decision ?? "comment", isOutdated ? "soft" : decision ?? ""));
  item.append(element("span", ` ${facts.join(", ")}`, "soft"), element("div", comment));
  return item;
}

// Draw the longest round length that fits.
function showScale(mpp, zoom) {
  const perScreenPixel = (mpp ? mpp[0] : 1) / 2 ** zoom;
  const longest = LONGEST_SCALE_PX * perScreenPixel;
  const power = 10 ** Math.floor(Math.log10(longest));
  const length = [5, 2, 1].map((digit) => digit * power).find((round) => round <= longest);
  let text = length >= 1000 ? `${length / 1000} mm` : `${length} µm`;
  if (!mpp) {
    text = `${length} px`;
  }
  byId("scale").textContent = text;
  byId("scale").style.width = `${length / perScreenPixel}px`;
}
