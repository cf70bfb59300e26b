const tip = document.body.appendChild(document.createElement("div"));
tip.id = "tip";
tip.hidden = true;
document.addEventListener("pointermove", (event) => {
  const text = event.target.dataset?.tip;
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  const beside = (at, size, room) => (at + 14 + size < room ? at + 14 : Math.max(0, at - 14 - size));
  tip.style.left = "0";
  tip.style.left = `${beside(event.clientX, tip.offsetWidth, innerWidth)}px`;
  tip.style.top = `${beside(event.clientY, tip.offsetHeight, innerHeight)}px`;
});
document.addEventListener("scroll", () => (tip.hidden = true));
