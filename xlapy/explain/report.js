const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const origins = (element) => [...element.classList].filter((name) => /^o\d+$/.test(name));
for (const element of all("main [class]")) element.classList.toggle("value", origins(element).length > 0);

// Brings a pane's first lit element into view. Passes stay closed, but a kernel opens.
function reveal(pane) {
  if (pane.id === "kernels") {
    for (const kernel of all(":scope > details", pane)) kernel.open = !!kernel.querySelector(".lit");
  }
  const visible = all(".lit", pane).filter((element) => element.checkVisibility());
  const best = visible.find((element) => pane.id === "kernels" && element.matches(".line")) ?? visible[0];
  best?.scrollIntoView({ block: "center", inline: best.matches(".node") ? "center" : "start" });
}

function pick(picked) {
  for (const element of all(".lit, .picked")) element.classList.remove("lit", "picked");
  if (!picked) return;
  picked.classList.add("picked");
  for (const name of origins(picked)) for (const element of all("." + name)) element.classList.add("lit");
  for (const pane of all(".pane")) if (!pane.contains(picked)) reveal(pane);
}

document.addEventListener("click", ({ target }) => {
  if (target.dataset?.tab) {
    for (const button of all("nav button")) button.classList.toggle("chosen", button === target);
    for (const tab of all(".tab")) tab.hidden = tab.id !== target.dataset.tab;
    reveal(document.getElementById(target.dataset.tab));
  } else if (target.closest(".value")) {
    pick(target.closest(".value"));
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") pick(null);
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!move || document.getElementById("queue").hidden) return;
  const steps = all("#queue tr[class]");
  const step = steps[steps.findIndex((row) => row.matches(".picked")) + move];
  if (!step) return;
  event.preventDefault();
  pick(step);
  step.scrollIntoView({ block: "nearest" });
});
