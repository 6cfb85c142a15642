// Loads the data, and shows the list or the slide that the address names.
// Text reaches the page only through `textContent`, so no name or comment is ever read as HTML.
"use strict";

const isExported = document.documentElement.hasAttribute("data-exported");

function byId(id) {
  return document.getElementById(id);
}

function element(tag, text = "", className = "") {
  const made = document.createElement(tag);
  made.textContent = text;
  made.className = className;
  return made;
}

function showFault(message) {
  byId("fault").textContent = message;
  byId("fault").hidden = !message;
}

async function ask(address, options) {
  let response;
  try {
    response = await fetch(address, options);
  } catch {
    throw new Error("The server does not answer. Is wsikit view, or its tunnel, still running?");
  }
  if (!response.ok) {
    throw new Error(await response.text());
  }
  return response.json();
}

// A page that is opened from disk may not fetch files. So an export's data are scripts, and each
// calls this function.
function deliver(data) {
  document.currentScript.delivered = data;
}

function runScript(address) {
  return new Promise((resolve, reject) => {
    const script = element("script");
    const finish = () => {
      script.remove();
      if (script.delivered) {
        resolve(script.delivered);
      } else {
        reject(new Error("Part of this export is missing. Unpack or copy the whole folder."));
      }
    };
    script.onload = finish;
    script.onerror = finish;
    script.src = address;
    document.head.append(script);
  });
}

function load(name) {
  return isExported ? runScript(`${name}.js`) : ask(name);
}

async function start() {
  const list = new SlideList(await load("table"));
  const slide = new SlidePage(list);

  function follow() {
    const id = location.hash.slice(1);
    const isSlide = list.has(id);
    showFault(id && !isSlide ? "That slide is no longer in the list." : "");
    byId("list").hidden = isSlide;
    byId("slide").hidden = !isSlide;
    if (isSlide) {
      slide.open(id);
    } else {
      slide.close();
      list.update();
    }
  }

  window.addEventListener("hashchange", follow);
  list.update();
  if (list.slides.length === 1 && !location.hash) {
    history.replaceState(null, "", `#${list.slides[0].id}`);
  }
  follow();
}

start().catch((error) => showFault(error.message));
