// Shows one panel at a time. Without this script they all show, one below another.
const panels = [...document.querySelectorAll("main > section")];
let current = 0;

function showNamedPanel() {
  current = Math.max(0, panels.findIndex((panel) => `#${panel.id}` === location.hash));
  panels.forEach((panel, number) => (panel.hidden = number !== current));
  for (const link of document.querySelectorAll("nav a")) {
    const chosen = link.hash === `#${panels[current].id}`;
    link.setAttribute("aria-current", chosen);
    if (chosen) link.scrollIntoView({ block: "nearest" });
  }
  document.querySelector("main").scrollTo(0, 0);
}

addEventListener("hashchange", showNamedPanel);
addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  const next = panels[current + { ArrowLeft: -1, ArrowRight: 1 }[event.key]];
  if (!next) return;
  event.preventDefault();
  location.replace(`#${next.id}`);
  showNamedPanel();
});
showNamedPanel();
