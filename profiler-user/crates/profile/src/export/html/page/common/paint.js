// Draws on canvases, in the colours of the style sheet.

const ROW = 20;
const STRIP = 4;

/** @typedef {(name: string) => string} Theme it gives a variable of the style sheet */

/** @returns {Theme} */
function readTheme() {
  const [style, known] = [getComputedStyle(document.documentElement), new Map()];
  return (name) => {
    if (!known.has(name)) known.set(name, style.getPropertyValue(`--${cssName(name)}`).trim());
    return known.get(name);
  };
}

// Clears the canvas, and returns a context that counts in CSS pixels.
function blankContext(canvas, width, height) {
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.textBaseline = "middle";
  return context;
}

const snapped = (x) => Math.round(x * devicePixelRatio) / devicePixelRatio;

/**
 * @param {CanvasRenderingContext2D} context
 * @param {string} name
 * @param {number} room in pixels
 */
function fitted(context, name, room) {
  let [text, letters] = [name, Array.from(name).length];
  for (let width; (width = context.measureText(text).width) > room;) {
    letters = Math.min(letters - 1, Math.floor((text.length * room) / width));
    text = shortName(name, letters);
  }
  return text;
}

function hatch(context, x, y, width, height) {
  context.save();
  context.beginPath();
  context.rect(x, y, width, height);
  context.clip();
  context.beginPath();
  for (let at = x - height; at < x + width; at += 7) {
    context.moveTo(at, y + height);
    context.lineTo(at + height, y);
  }
  context.lineWidth = 2.5;
  context.stroke();
  context.restore();
}

// `strength` is below 1 for a box that is to stand back.
function paintBox(context, theme, item, y, strength) {
  const x = snapped(item.x);
  const [width, height] = [Math.max(snapped(item.x + item.width) - x - 1, 0.5), ROW - 1];
  const { isMarker, isInlined } = functions[item.box.fn];
  const { colour, opacity = 1, strip } = item.box.look;
  context.fillStyle = context.strokeStyle = theme(item.narrow ? "neutral" : colour);
  context.globalAlpha =
    strength * (item.narrow ? 0.6 : isMarker ? 0.25 : isInlined ? 0.5 : opacity);
  context.fillRect(x, y, width, height);
  if (item.narrow) return;
  if (isMarker) {
    context.globalAlpha = strength * 0.5;
    hatch(context, x, y, width, height);
    context.globalAlpha = strength;
    context.strokeRect(x + 0.5, y + 0.5, width - 1, height - 1);
  }
  if (strip) {
    context.clearRect(x, y + height - STRIP - 0.5, width, STRIP + 0.5);
    Object.assign(context, { globalAlpha: strength, fillStyle: theme(strip) });
    context.fillRect(x, y + height - STRIP, width, STRIP);
  }
  if (width < 28) return;
  context.globalAlpha = Math.min(1, strength + 0.3);
  context.fillStyle = theme("text");
  context.font = `${isInlined ? "italic " : ""}12px ${theme("sans")}`;
  context.fillText(fitted(context, item.box.name, width - 9), x + 5, y + ROW / 2 - (strip ? 1 : 0));
}
