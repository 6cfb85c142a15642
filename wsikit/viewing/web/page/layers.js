// A slide's layers in Leaflet. A place is in level-0 pixels, and zoom 0 shows those one for one.
"use strict";

const HATCH_PX = 8;
const OUTLINE_PX = 1.5;
const KEPT_SQUARES = 64;

// Where a slide's level-0 pixels lie in Leaflet's world, which begins at the scanned corner.
class World {
  constructor(slide) {
    [this.x, this.y] = slide.bounds;
    this.tilePx = slide.tilePx;
    // A scanner's pixels may not be square.
    const stretch = slide.mpp ? slide.mpp[1] / slide.mpp[0] : 1;
    this.tileSize = L.point(this.tilePx, Math.round(this.tilePx * stretch));
    const transformation = new L.Transformation(1, 0, this.tileSize.y / this.tilePx, 0);
    this.crs = L.extend({}, L.CRS.Simple, { transformation });
    this.layerOptions = {
      tileSize: this.tileSize,
      bounds: this.boundsOf(slide.bounds),
      minZoom: -Infinity,
      updateWhenZooming: false,
    };
  }

  placeOf([x, y]) {
    return L.latLng(y - this.y, x - this.x);
  }

  boundsOf([x, y, width, height]) {
    return L.latLngBounds(this.placeOf([x, y]), this.placeOf([x + width, y + height]));
  }
}

// Squares of canvas, each of which `paint(context, coords)` fills when its data have come.
const PaintedLayer = L.GridLayer.extend({
  createTile(coords, done) {
    const canvas = element("canvas");
    canvas.width = canvas.height = this.options.tileSize.x;
    this.options.paint(canvas.getContext("2d"), coords).then(
      () => done(null, canvas),
      (error) => done(error, canvas),
    );
    return canvas;
  },
});

function loadPicture(address) {
  return new Promise((resolve, reject) => {
    const picture = new Image();
    picture.onload = () => resolve(picture);
    picture.onerror = () => reject(new Error(address));
    picture.src = address;
  });
}

function slideLayer(world, slide) {
  const [finest, coarsest] = slide.levels;
  return L.tileLayer(`${slide.files}/tiles/{level}/{x}/{y}.jpg`, {
    ...world.layerOptions,
    level: (coords) => -coords.z,
    minNativeZoom: -coarsest,
    maxNativeZoom: -finest,
    zIndex: 2,
  });
}

// One picture that spans a box. It is cut into squares, since a browser cannot enlarge it whole
// as far as a slide is zoomed.
function pictureLayer(world, address, box, options, finish = () => {}) {
  const loading = loadPicture(address);

  async function paint(context, coords) {
    const picture = await loading;
    const [x, y, width, height] = box;
    const scale = 2 ** coords.z;
    const left = (x - world.x) * scale - coords.x * world.tilePx;
    const top = (y - world.y) * scale - coords.y * world.tilePx;
    context.drawImage(picture, left, top, width * scale, height * scale);
    finish(context);
  }

  return new PaintedLayer({ ...world.layerOptions, ...options, paint });
}

// Put diagonal lines on a veil in place of what has been drawn.
function hatch(context) {
  const cell = element("canvas");
  cell.width = cell.height = HATCH_PX;
  const pen = cell.getContext("2d");
  pen.fillStyle = "#fff6";
  pen.fillRect(0, 0, HATCH_PX, HATCH_PX);
  pen.strokeStyle = "#282828";
  pen.moveTo(0, HATCH_PX);
  pen.lineTo(HATCH_PX, 0);
  pen.stroke();
  context.globalCompositeOperation = "source-in";
  context.fillStyle = context.createPattern(cell, "repeat");
  context.fillRect(0, 0, context.canvas.width, context.canvas.height);
}

// The outlines come in the squares of one level, and each finer square is drawn from one of those.
function nucleiLayer(world, slide) {
  const { level, stepsPerPixel, colours } = slide.nuclei;
  const squares = new Map();

  function squareAt(col, row) {
    const name = `${slide.files}/nuclei/${col}/${row}`;
    if (!squares.has(name)) {
      squares.set(name, load(name));
    }
    if (squares.size > KEPT_SQUARES) {
      squares.delete(squares.keys().next().value);
    }
    return squares.get(name);
  }

  async function paint(context, coords) {
    const parts = 2 ** (coords.z + level);
    const square = await squareAt(Math.floor(coords.x / parts), Math.floor(coords.y / parts));
    context.translate(-(coords.x % parts) * world.tilePx, -(coords.y % parts) * world.tilePx);
    context.lineWidth = OUTLINE_PX;
    const scale = parts / stepsPerPixel;
    square.outlines.forEach((outline, index) => {
      context.beginPath();
      for (let at = 0; at < outline.length; at += 2) {
        context.lineTo(outline[at] * scale, outline[at + 1] * scale);
      }
      context.closePath();
      context.strokeStyle = colours[square.grades[index]];
      context.stroke();
    });
  }

  return new PaintedLayer({ ...world.layerOptions, minZoom: -level, zIndex: 5, paint });
}

function outlineLayer(world, outline) {
  const rings = outline.rings.map((ring) => ring.map((point) => world.placeOf(point)));
  return L.polyline(rings, { color: outline.colour, weight: 2, interactive: false });
}
