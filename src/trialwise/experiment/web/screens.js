// Renders a script's screens as DOM elements. Strings become text nodes, never HTML.

function createElement(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function createSvg(...symbols) {
  const namespace = "http://www.w3.org/2000/svg";
  const svg = document.createElementNS(namespace, "svg");
  svg.setAttribute("viewBox", "-72 -72 144 144");
  for (const [name, className] of symbols) {
    const use = svg.appendChild(document.createElementNS(namespace, "use"));
    use.setAttribute("href", `#${name}`);
    use.setAttribute("class", className);
  }
  return svg;
}

function createFramedPicture({ picture, frame, look = "" }, className) {
  const svg = createSvg([frame, `frame ${frame}`], [picture, "stimulus"]);
  return createElement("div", `${className} ${look}`, svg);
}

function drawScreen(screen, participant = "") {
  const children = [];
  if (screen.text) {
    children.push(createElement("p", "text", screen.text.replaceAll("{participant}", participant)));
  }
  if (screen.above) children.push(createFramedPicture(screen.above, "above"));
  if (screen.centre) children.push(createSvg([screen.centre, "centre"]));
  if (screen.caption) children.push(createElement("p", "caption", screen.caption));
  const options = ["left", "right"]
    .filter((side) => screen[side])
    .map((side) => {
      const option = screen[side];
      const node = option.picture
        ? createFramedPicture(option, "option")
        : createElement("button", "", option.label);
      Object.assign(node, { tabIndex: -1 }).dataset.side = side;
      return node;
    });
  if (options.length) children.push(createElement("div", "row", ...options));
  return createElement("div", "screen", ...children);
}

function showMessage(text, ...children) {
  const screen = drawScreen({ text });
  screen.append(...children);
  document.getElementById("task").replaceChildren(screen);
}
