// Draws on canvases, in the colours of the style sheet.

const ROW = 20;

function readTheme() {
  const style = getComputedStyle(document.documentElement);
  const names = [
    "sans",
    "card",
    "text",
    "dim",
    "line",
    "accent",
    "neutral",
    "application",
    "enclave",
    "host",
    "kernel",
    "paging",
  ];
  const theme = Object.fromEntries(
    names.map((name) => [name, style.getPropertyValue(`--${name}`).trim()]),
  );
  return { ...theme, none: theme.neutral, profiler: theme.neutral };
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

// Takes the middle out of a long name, since both of its ends tell something.
function fitted(context, text, room) {
  const width = context.measureText(text).width;
  if (width <= room) return text;
  const letters = Array.from(text);
  for (let kept = Math.floor((letters.length * room) / width) - 1; kept >= 2; kept--) {
    const tail = kept < 12 ? 0 : Math.floor(kept / 2);
    const short = [
      ...letters.slice(0, kept - tail),
      "…",
      ...letters.slice(letters.length - tail),
    ].join("");
    if (context.measureText(short).width <= room) return short;
  }
  return "";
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
  const { name, colour, isMarker, isInlined } = functions[item.box.fn];
  context.fillStyle = context.strokeStyle = item.narrow ? theme.neutral : theme[colour];
  context.globalAlpha = strength * (item.narrow ? 0.6 : isMarker ? 0.25 : isInlined ? 0.5 : 1);
  context.fillRect(x, y, width, height);
  if (item.narrow) return;
  if (isMarker) {
    context.globalAlpha = strength * 0.5;
    hatch(context, x, y, width, height);
    context.globalAlpha = strength;
    context.strokeRect(x + 0.5, y + 0.5, width - 1, height - 1);
  }
  if (width < 28) return;
  context.globalAlpha = Math.min(1, strength + 0.3);
  context.fillStyle = theme.text;
  context.font = `${isInlined ? "italic " : ""}12px ${theme.sans}`;
  context.fillText(fitted(context, name, width - 9), x + 5, y + ROW / 2);
}
